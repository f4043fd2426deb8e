"""The table of a whole checkpoint, which each step of assembly takes and returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.roles import find_roles, guess_role
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.storage.files import File
from ckptool.storage.system import cached_property
from ckptool.tables.table import BrokenPiece, Entry, Piece, Table
from ckptool.tensors.boxes import BoxIndex
from ckptool.tensors.names import Role, natural_order

T = TypeVar("T")


class Shard(Struct):
    """One file of a checkpoint, with its table or with the error that opening it gave."""

    file: File
    table: Table | None = None
    error: CkptoolError | None = None

    @property
    def problems(self) -> Sequence[CkptoolError]:
        """The damage that opening the file found."""
        if self.table:
            return self.table.problems
        return [self.error] if self.error else []


class Catalog(Struct, kw_only=True, dict=True):
    """The tensors of some shards together. A step never changes a catalog: it returns a new one."""

    path: str
    """The path for errors that concern no single file."""
    shards: Sequence[Shard]
    entries: dict[str, Entry]
    problems: Sequence[CkptoolError] = ()
    """The damage that has been found, apart from the errors of single entries."""
    lost: dict[str, CkptoolError] = {}
    """The tensors that should exist but that no shard gave, each with the reason."""
    listing_error: CkptoolError | None = None
    """Damage that may have hidden tensors whose names are not known."""
    untraceable: str | None = None
    """What could have been lost without a sign, such as "a frozen layer", where nothing lists the files of a save."""
    boxes: dict[str, BoxIndex[Piece]] = {}
    """An index of the pieces of each tensor that is not one whole piece."""
    gaps: Sequence[CkptoolError] = ()
    """An error for each tensor whose pieces do not fill it."""
    side_files: Sequence[File] = ()
    """The other files on which the tensors depend, such as a `config.json`. A change to one outdates the catalog."""
    is_joined: bool = False
    """Whether the tensors are joined from the files of ranks, and so are not those that the shards' tables list."""
    notes: Sequence[str] = ()
    """What the steps have to tell the user, which is no damage."""
    quantization: str | None = None
    """The method by which some weights were quantized, once they have been dequantized or refused."""
    stored_parts: Mapping[str, str | None] = {}
    """The stored tensors that dequantizing has used up, each with its weight. A scale of activations has none."""
    config_changes: dict[str, int] = {}
    """The settings of the model's `config.json` that an adapter has changed, such as `vocab_size`."""
    unadapted: Mapping[str, Entry] = {}
    """What the base has in the place of each tensor that an adapter has changed, unless it is new or resized."""
    parts: Mapping[str, Catalog] = {}
    """The catalog of each model of a pipeline, in which the names have no prefix."""

    @property
    def tables(self) -> list[Table]:
        """The tables of the shards that opened."""
        return [shard.table for shard in self.shards if shard.table]

    @cached_property
    def other_roles(self) -> dict[str, Role]:
        """The role of each tensor that is not a weight."""
        return find_roles(self.entries)

    def iter_files(self) -> Iterator[File]:
        """Yield every file that the tensors depend on, absent ones too. A file may come more than once."""
        for shard in self.shards:
            yield shard.file
            if shard.table:
                yield from shard.table.files
        yield from self.side_files

    def role_of(self, name: str) -> Role:
        """Return the role of a tensor, which may be a lost one."""
        return self.other_roles.get(name, "weight") if name in self.entries else guess_role(name)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(natural_order(self.entries))

    def list_problems(self) -> list[CkptoolError]:
        """Return all the damage that is known without reading values, without repeats."""
        problems = list(self.problems)
        for name, entry in self.entries.items():
            if entry.error and not isinstance(entry.error, UnsupportedError):
                problems.append(entry.error.for_tensor(name))
        for name, entry in self.entries.items():
            for piece in entry.pieces:
                if type(piece) is BrokenPiece:
                    problems.append(piece.error.for_tensor(name))
        if not self.listing_error:  # A lost shard explains the gaps, which would only bury it.
            problems += self.gaps
        return list({str(problem): problem for problem in problems}.values())


def join_parts(path: str, parts: Mapping[str, Catalog]) -> Catalog:
    """Return the catalog of a pipeline's `parts`, in which `conv.weight` of `unet` is called `unet.conv.weight`."""
    renamed = [_add_prefix(f"{name}.", part) for name, part in parts.items()]
    return Catalog(
        path=path,
        shards=[shard for part in renamed for shard in part.shards],
        entries={name: entry for part in renamed for name, entry in part.entries.items()},
        problems=[problem for part in renamed for problem in part.problems],
        lost={name: error for part in renamed for name, error in part.lost.items()},
        listing_error=next((part.listing_error for part in renamed if part.listing_error), None),
        boxes={name: index for part in renamed for name, index in part.boxes.items()},
        gaps=[gap for part in renamed for gap in part.gaps],
        side_files=[file for part in renamed for file in part.side_files],
        notes=[note for part in renamed for note in part.notes],
        quantization=next((part.quantization for part in renamed if part.quantization), None),
        stored_parts={name: weight for part in renamed for name, weight in part.stored_parts.items()},
        parts=parts,
    )


def add_modules(model: Catalog, modules: Mapping[str, Catalog]) -> Catalog:
    """Return `model` with the tensors of its later modules, named as in `2_Dense.linear.weight`."""
    added = join_parts(model.path, modules)
    return replace(
        model,
        entries=model.entries | added.entries,
        problems=[*model.problems, *added.problems],
        lost=model.lost | added.lost,
        listing_error=model.listing_error or added.listing_error,
        boxes=model.boxes | added.boxes,
        gaps=[*model.gaps, *added.gaps],
    )


def _add_prefix(prefix: str, part: Catalog) -> Catalog:
    """Return the catalog with `prefix` before every name. The roles are those that the part has on its own."""

    def rename_keys(by_name: Mapping[str, T]) -> dict[str, T]:
        return {prefix + name: value for name, value in by_name.items()}

    def rename_error(error: CkptoolError) -> CkptoolError:
        return error if error.tensor is None else error.for_tensor(prefix + error.tensor)

    entries = {name: replace(entry, role=part.role_of(name)) for name, entry in part.entries.items()}
    return replace(
        part,
        entries=rename_keys(entries),
        problems=[rename_error(problem) for problem in part.problems],
        lost=rename_keys({name: rename_error(error) for name, error in part.lost.items()}),
        boxes=rename_keys(part.boxes),
        stored_parts={prefix + name: weight and prefix + weight for name, weight in part.stored_parts.items()},
        gaps=[rename_error(gap) for gap in part.gaps],
    )
