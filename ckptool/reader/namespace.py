"""A set of tensor names that may have lost some to damage, and what to say of a name that is not in it."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from ckptool.assembly.quantized.detection import find_codes_of
from ckptool.errors import CkptoolError, NotFoundError
from ckptool.tensors.names import closest_names
from ckptool.tensors.roles import Role


class Namespace(Protocol):
    """The names that selectors are matched against: those of a checkpoint, or of both sides of a `diff`."""

    @property
    def path(self) -> str:
        """The path that errors name."""

    @property
    def lost(self) -> Mapping[str, CkptoolError]:
        """The names that should be there, and why each is not."""

    @property
    def listing_error(self) -> CkptoolError | None:
        """The damage, if there is any, that may have hidden tensors whose names are not known."""

    @property
    def stored_parts(self) -> Mapping[str, str | None]:
        """The stored codes and scales that are shown as values instead, each with its weight if it has one."""

    def role_of(self, name: str) -> Role:
        """Return the role of a tensor, which may be a lost one."""

    def __contains__(self, name: object) -> bool: ...

    def __iter__(self) -> Iterator[str]:
        """Yield the names in natural order."""


def explain_absence(names: Namespace, name: str) -> CkptoolError:
    """Return the error for a name that is not there: the damage that took it, or else the closest names."""
    if damage := names.lost.get(name):
        return damage.for_tensor(name)
    if names.listing_error:
        error = names.listing_error.for_tensor(None)
        error.cause += f', and tensor "{name}" is not in the rest of the checkpoint'
        return error
    closest = ", ".join(f'"{similar}"' for similar in closest_names(str(name), names))
    hint = f"Closest: {closest}." if closest else "`ckptool ls` shows the names."
    if name in names.stored_parts:
        weight = names.stored_parts[name]
        what = f'a stored part of the quantized weight "{weight}"' if weight else "a stored scale of activations"
        hint = f"It is {what}. Add `dequantize=False` to see the stored tensors."
    elif codes := find_codes_of(str(name), names):
        hint = f'It is stored quantized, as "{codes}". Give `dequantize=True` to read it.'
    return NotFoundError(f'no tensor matches "{name}"', path=names.path, hint=hint)
