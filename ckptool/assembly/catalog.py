"""The table of a whole checkpoint, which each step of assembly takes and returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ckptool.assembly.roles import find_roles, guess_role
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.storage.files import File
from ckptool.storage.locks import cached_property
from ckptool.tables.table import BrokenPiece, Entry, Piece, Table
from ckptool.tensors.boxes import BoxIndex
from ckptool.tensors.names import natural_order
from ckptool.tensors.roles import Role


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
    """Errors that concern no single file name this path."""
    shards: Sequence[Shard]
    entries: dict[str, Entry]
    problems: Sequence[CkptoolError] = ()
    """This is the damage that has been found, apart from the errors of single entries."""
    lost: dict[str, CkptoolError] = {}
    """These tensors should exist, but no shard gave them. Each has the reason."""
    listing_error: CkptoolError | None = None
    """This damage may have hidden tensors whose names are not known."""
    boxes: dict[str, BoxIndex[Piece]] = {}
    """Each tensor that is not one whole piece has an index of its pieces here."""
    gaps: Sequence[CkptoolError] = ()
    """There is an error here for each tensor whose pieces do not fill it."""
    side_files: Sequence[File] = ()
    """The tensors depend on these files too, such as a `config.json`. A change to one outdates the catalog."""
    is_joined: bool = False
    """Whether the tensors are joined from the files of ranks, and so are not those that the shards' tables list."""
    notes: Sequence[str] = ()
    """The steps tell the user these things, which are no damage."""
    quantization: str | None = None
    """The method by which some weights were quantized, once they have been dequantized or refused."""
    stored_parts: Mapping[str, str | None] = {}
    """The stored tensors that dequantizing has used up, each with its weight. A scale of activations has none."""
    config_changes: dict[str, int] = {}
    """An adapter has changed these settings of the model's `config.json`, such as `vocab_size`."""
    parts: Mapping[str, Catalog] = {}
    """A pipeline has the catalog of each of its models here, in which the names have no prefix."""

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
