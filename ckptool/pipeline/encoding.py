"""Turns the values of a saved state into bytes and back.

This is the one place where the standard library's JSON is used in place of msgspec's. A state must keep NaN, the
infinities, and names that are not UTF-8. msgspec writes the first two as null and refuses the third.
"""

import base64
import json
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from ckptool import errors
from ckptool.errors import CkptoolError, StateError

T = TypeVar("T")

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
"""An int whose range is checked when it is read from a state."""


def encode(value: Any) -> bytes:
    """Return plain data, bytes and structs as JSON."""
    return json.dumps(value, default=_to_plain_data, separators=(",", ":")).encode()


def _to_plain_data(item: msgspec.Struct | bytes) -> dict[str, Any] | str:
    if isinstance(item, bytes):
        return base64.b64encode(item).decode()
    return msgspec.structs.asdict(item)


def decode(data: bytes, type: type[T]) -> T:
    """Return the value of that type which `data` holds, or raise `StateError` if it holds anything else."""
    try:
        return msgspec.convert(json.loads(data), type)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StateError(f"the state is damaged ({error})") from error


def format_value(value: Any) -> str:
    """Return a decoded value as a message shows it."""
    return json.dumps(value)


class SavedError(msgspec.Struct):
    """An error as a state holds it."""

    kind: str
    """The name of its class in `ckptool.errors`."""
    cause: str
    path: str | None = None
    tensor: str | None = None
    hint: str | None = None

    @classmethod
    def from_error(cls, error: CkptoolError) -> "SavedError":
        """Describe `error`. A class of another module is saved as its nearest base in `ckptool.errors`."""
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(kind.__name__, error.cause, path=error.path, tensor=error.tensor, hint=error.hint)

    def to_error(self) -> CkptoolError:
        """Return the error that was saved."""
        kind = _ERROR_CLASSES.get(self.kind, CkptoolError)
        return kind(self.cause, path=self.path, tensor=self.tensor, hint=self.hint)


_ERROR_CLASSES = {
    name: value for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, CkptoolError)
}
