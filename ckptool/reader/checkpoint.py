"""The slice reader: a checkpoint's shards, each opened through its format, as one read-only mapping of tensors."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.quantized.step import find_codes_of, may_be_quantized
from ckptool.assembly.steps import assemble
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError, short_path
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe, diagnose_failed_download
from ckptool.formats.shards import WantedNames, read_index
from ckptool.reader.tensor import Tensor
from ckptool.storage.files import File
from ckptool.storage.registry import find_file, open_as_archive, open_store, store_for
from ckptool.storage.store import Store
from ckptool.storage.system import ProcessLock, cached_property
from ckptool.tables.checksums import CRC32, Checksum
from ckptool.tables.pickle_globals import (
    PickleReport,
    list_dangerous_globals,
    report_pickle_globals,
    warn_of_dangerous_globals,
)
from ckptool.tables.table import OpenFunction, Table
from ckptool.tensors.names import Role, closest_names, natural_order

_MAX_SHARDS_OPENED_SINGLY = 8
"""Each opening assembles the catalog anew, so a caller who goes on to more shards than this gets all the rest."""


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


class Checkpoint(Mapping[str, Tensor]):
    """A mapping from names to tensors, in natural order. `ckptool.open` makes one, and any thread may use it.

    It needs no closing: its file descriptors come from a bounded pool, and are closed when it is freed.
    """

    def __init__(
        self,
        source: Source,
        open_function: OpenFunction | None = None,
        preferred_shard: int | None = None,
        *,
        store: Store | None = None,
        wanted_names: WantedNames = (),
    ) -> None:
        """Open all the shards, or at first only the preferred one, or those in which the index has `wanted_names`."""
        self.store = store or open_store(source.name)
        self.shard_count = len(source.shards)
        self.open_function = open_function
        """The caller's own, if there is one."""
        self.indexes = [read_index(find_file(self.store, path).store, path) for path in source.indexes]
        self._typed_path = source.name
        self._real_path = self.store.real_path(source.name)
        self._source = replace(source, name=self.store.absolute(source.name))
        self._lock = ProcessLock()
        self._dangerous_globals: list[str] = []
        self.inputs = {name: Checkpoint(other) for name, other in source.inputs.items()}
        """The other checkpoints from which its tensors are computed, such as its `adapter`."""
        first_paths = list(dict.fromkeys(self._find_wanted(wanted_names).values()))
        if preferred_shard is not None and 0 <= preferred_shard < len(source.shards) and source.can_spare_shards:
            first_paths = [source.shards[preferred_shard]]
        self._local_shard_files: dict[str, File] = {}
        """While shards are spared, this fixes the version of each. For a URL that would cost a request."""
        if first_paths and self.store.is_local:
            files = self.store.map(partial(find_file, self.store), source.shards)
            self._local_shard_files = dict(zip(source.shards, files, strict=True))
        self._catalog = self._open_and_assemble({}, first_paths or source.shards)
        if not self._catalog.tables:
            self.catalog()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}>"

    # A Mapping compares by its items, which would open every shard.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Tensor:
        catalog = self._find_catalog_for(name)
        if name not in catalog.entries:
            raise explain_absence(self, name)
        return Tensor(self, name, catalog)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._find_catalog_for(name).entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self.catalog().entries)

    @property
    def path(self) -> str:
        """The path as it was first given, or the real path once a change of folder or of a link has outdated that."""
        with suppress(OSError):  # The working folder may have been deleted.
            if self.store.real_path(self._typed_path) == self._real_path:
                return self._typed_path
        return short_path(self._real_path)

    @property
    def source(self) -> Source:
        """What discovery found, from which another process can open the same checkpoint."""
        return replace(self._source, name=self.path)

    @property
    def stores(self) -> Sequence[Store]:
        """The stores that its values are read from."""
        return (self.store, *(other.store for other in self.inputs.values()))

    @property
    def format(self) -> str:
        """The name of its format, such as `safetensors`."""
        return self._catalog.tables[0].format

    @property
    def files(self) -> list[str]:
        """The files that make it up, with any that should exist but do not. An archive stands for those in it."""
        catalog = self.catalog()
        optional_paths = {file.path for file in catalog.side_files if not file.is_regular}
        paths = [file.outermost.path for file in self.iter_files(catalog) if file.path not in optional_paths]
        return [short_path(path) for path in dict.fromkeys(paths)]

    @property
    def metadata(self) -> dict[str, Any]:
        """What is stored beside the tensors. Where shards differ, a key has the value of the first.

        Lists of names are joined instead, so that no shard can hide the classes that another one names.
        """
        stored = [(shard.file.path, shard.table.read_metadata()) for shard in self.catalog().shards if shard.table]
        stored += [(index.file.path, index.metadata) for index in self.indexes]
        metadata: dict[str, Any] = {}
        for path, values in stored:
            prefix = self.get_prefix(path)
            for own_key, value in values.items():
                key = prefix + own_key if prefix else own_key
                known = metadata.setdefault(key, value)
                if known != value and _is_list_of_names(known) and _is_list_of_names(value):
                    metadata[key] = list(dict.fromkeys(known + value))
        return metadata

    @property
    def problems(self) -> list[CkptoolError]:
        """The damage that is known without reading values."""
        return self.catalog().list_problems()

    @property
    def open_catalog(self) -> Catalog:
        """The catalog of the shards that are open already. Unlike `catalog()`, this opens no other."""
        return self._catalog

    @property
    def lost(self) -> Mapping[str, CkptoolError]:
        """The tensors that should be there but are not, each with the reason."""
        return self.catalog().lost

    @property
    def stored_parts(self) -> Mapping[str, str | None]:
        """The stored codes and scales that its weights are computed from, each with its weight."""
        return self.catalog().stored_parts

    @property
    def listing_error(self) -> CkptoolError | None:
        """The damage, if there is any, that may have hidden tensors whose names are not known."""
        return self.catalog().listing_error

    @property
    def is_lone_array(self) -> bool:
        """Whether it is one array with no name of its own, as a `.npy` file is."""
        return self._catalog.tables[0].is_lone_array and len(self) == 1

    @property
    def notes(self) -> list[str]:
        """What the formats and assembly have to tell the user about the shards that are open."""
        notes = []
        for shard in self._catalog.shards:
            if shard.table:
                notes += [f"{short_path(shard.file.path)}: {note}" for note in shard.table.notes]
        return [*notes, *self._catalog.notes]

    def tell_notes(self) -> None:
        """Give its notes to the user, as each job does for its inputs."""
        for message in self.notes:
            notes.note(message)

    def report_pickles(self) -> PickleReport | None:
        """Return what its pickles name, or None if it has none. The items of DCP count once `metadata` is read."""
        found = _list_pickle_globals(self.catalog().shards)
        return report_pickle_globals(*found) if found else None

    def warn_of_dangerous_pickles(self) -> None:
        """Log one warning if the pickles of the shards that are open name anything dangerous."""
        if dangers := list_dangerous_globals(*_list_pickle_globals(self._catalog.shards)):
            warn_of_dangerous_globals(self.path, dangers)
        for other in self.inputs.values():
            other.warn_of_dangerous_pickles()

    def get_prefix(self, path: str) -> str:
        """Return what comes before the names in a shard or an index: `unet.` in a pipeline, and otherwise nothing."""
        part = self._source.find_part(path)
        return f"{part.name}." if part else ""

    def role_of(self, name: str) -> Role:
        """Return the role of a tensor, which may be a lost one."""
        return self.catalog().role_of(name)

    def catalog(self) -> Catalog:
        """Return the catalog of all the shards. This opens those that have been spared so far."""
        if not self._is_all_open:
            self._open_more_shards(self._source.shards)
        if not any(shard.table for shard in self._catalog.shards):
            raise self._catalog.problems[0]
        return self._catalog

    def open_wanted(self, wanted_names: WantedNames) -> Catalog:
        """Return a catalog that has the wanted tensors if any does. The index, if it can, spares the other shards."""
        shard_of_name = {} if self._is_all_open else self._find_wanted(wanted_names)
        if shard_of_name and len(self._catalog.shards) < _MAX_SHARDS_OPENED_SINGLY:
            self._open_more_shards(shard_of_name.values())
        catalog = self._catalog
        open_paths = {shard.file.path for shard in catalog.shards} if shard_of_name else set()
        if shard_of_name and all(path in open_paths and name in catalog for name, path in shard_of_name.items()):
            return catalog
        return self.catalog()

    def iter_files(self, catalog: Catalog | None = None) -> Iterator[File]:
        """Yield each file of `catalog` once, or by default each file that is known without opening more shards.

        The default includes the local shards that are not open yet, so that no output can replace one of them.
        """
        files = [index.file for index in self.indexes]
        files += (catalog or self._catalog).iter_files()
        for other in self.inputs.values():
            files += other.iter_files()
        if catalog is None:
            files += self._local_shard_files.values()
        first_seen: dict[str, File] = {}
        for file in files:
            first_seen.setdefault(file.path, file)
        return iter(first_seen.values())

    def iter_protected_files(self) -> Iterator[File]:
        """Yield the files that no output may replace: its own, and the side files such as `config.json`."""
        from ckptool.assembly.side_files import iter_local_side_files

        yield from self.iter_files()
        for checkpoint in (self, *self.inputs.values()):
            yield from iter_local_side_files(checkpoint.open_catalog)

    def has_changed(self, store: Store | None = None) -> bool:
        """Return whether any of its known files has another version now, as `store` sees them."""
        store = store or self.store
        files = {file.outermost.path: file.outermost for file in self.iter_files()}.values()
        return any(store.map(lambda file: store_for(file.path, store).identity(file.path) != file.identity, files))

    def require_unchanged(self) -> None:
        """Raise `ChangedError` if any of its known files has another version now."""
        for file in self.iter_files():
            file.require_unchanged()

    @cached_property
    def _names(self) -> list[str]:
        return natural_order(self.catalog().entries)

    @property
    def _is_all_open(self) -> bool:
        return len(self._catalog.shards) >= self.shard_count

    def _find_wanted(self, wanted_names: WantedNames) -> dict[str, str]:
        """Return the shard of each wanted tensor by its name, or nothing unless the checkpoint's one index has all."""
        if not self._source.has_own_index:
            return {}
        shard_of_name = self.indexes[0].find_wanted(wanted_names)
        return shard_of_name if all(path in self._source.shards for path in shard_of_name.values()) else {}

    def _find_catalog_for(self, name: str) -> Catalog:
        """Return a catalog that has the tensor if any does. Of several copies, it has the one that the index names."""
        if name in self._catalog and (self._is_all_open or not self._find_wanted([[name]])):
            return self._catalog
        return self.open_wanted([[name]])

    def _open_shard(self, path: str) -> Shard:
        part = self._source.find_part(path)  # The parts of a pipeline may differ in format.
        format = _choose_format(part.source if part else self._source, self.open_function)
        return _open_shard_file(self._local_shard_files.get(path) or find_file(self.store, path), format)

    def _assemble(self, shards: Sequence[Shard]) -> Catalog:
        # The warning comes first, since assembly may fail.
        dangerous = list_dangerous_globals(*_list_pickle_globals(shards))
        if dangerous != self._dangerous_globals:
            self._dangerous_globals = dangerous
            warn_of_dangerous_globals(self.path, dangerous)
        inputs = {name: other.catalog() for name, other in self.inputs.items()}
        return assemble(self._source, shards, self.indexes, inputs)

    def _open_more_shards(self, paths: Iterable[str]) -> None:
        with self._lock:
            opened = {shard.file.path: shard for shard in self._catalog.shards}
            new_paths = [path for path in dict.fromkeys(paths) if path not in opened]
            if not new_paths:
                return
            with self.store.caching():
                self.require_unchanged()
                self._catalog = self._open_and_assemble(opened, new_paths)

    def _open_and_assemble(self, opened: dict[str, Shard], new_paths: Sequence[str]) -> Catalog:
        """Return the catalog of the `opened` shards and the new ones. A quantized model is opened whole."""
        opened = opened | dict(zip(new_paths, self.store.map(self._open_shard, new_paths), strict=True))
        catalog = self._assemble([opened[path] for path in self._source.shards if path in opened])
        spared_paths = [path for path in self._source.shards if path not in opened]
        if spared_paths and self._source.shows_values and (catalog.quantization or may_be_quantized(catalog)):
            return self._open_and_assemble(opened, spared_paths)  # Codes and their scales may be in different shards.
        return catalog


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


def _choose_format(source: Source, open_function: OpenFunction | None) -> Format:
    """Return the format that opens the shards of `source`: the caller's function, or else what discovery found."""
    if open_function is not None:
        return Format("custom", open=lambda file: open_function(file.path), sniff=lambda probe: True)
    if source.format is None:
        return Format("unknown", open=_refuse_unknown_format, sniff=lambda probe: True)
    return registry.format_named(source.format)


def _refuse_unknown_format(file: File) -> Table:
    raise registry.unknown_format_error(Probe(file))


def _open_shard_file(file: File, format: Format) -> Shard:
    """Return the shard in `file`. If the file is absent, damaged or unsupported, the shard holds the error."""
    if error := file.missing_bytes_error(0):
        return Shard(file, error=error)
    try:
        inside = open_as_archive(file.store, file.path) if format.opens_folder else None
        opened = File(inside, file.path) if inside else file
        return Shard(file, _add_archive_facts(opened, format.open(opened)))
    except (CorruptError, MissingError, UnsupportedError) as error:
        if file.archive_damage and isinstance(error, CorruptError):
            return Shard(file, error=file.archive_damage)
        return Shard(file, error=_diagnose_wrong_content(file, format) or error)


def _add_archive_facts(file: File, table: Table) -> Table:
    """If the shard lies in an archive, add the archive's damage and its checksums to what the format has found."""
    if file.archive is None:
        return table
    files = {each.path: each for each in (*table.files, file) if each.is_regular}.values()
    crcs = {id(each.stored_crc.source): each.stored_crc for each in files if each.stored_crc}.values()
    checksums = [Checksum(source, offset=0, size=source.size, expected=crc, crc=CRC32) for source, crc in crcs]
    return replace(
        table,
        problems=[file.archive_damage, *table.problems] if file.archive_damage else table.problems,
        checksums=[*table.checksums, *checksums],
        checksums_cover_values=table.checksums_cover_values or all(each.stored_crc for each in files if each.size),
    )


def _diagnose_wrong_content(file: File, format: Format) -> CkptoolError | None:
    """Return a better error than the parser's if the file is something else altogether, such as a web page."""
    if not file.is_regular:
        return None
    try:
        probe = Probe(file)
    except (CorruptError, UnsupportedError) as error:  # An archive cannot give the file's bytes.
        return error
    with suppress(CorruptError):
        if _should_have_signature(file, format) and not format.sniff(probe) and not registry.detect_format(probe):
            return registry.unknown_format_error(probe)
    return diagnose_failed_download(probe)


def _should_have_signature(file: File, format: Format) -> bool:
    """Return whether the format should know the file by its content. An entry file may have no signature."""
    if format.find_entry_file is None:
        return True
    return format.entry_file_name is not None and os.path.basename(file.path) != format.entry_file_name


def _list_pickle_globals(shards: Sequence[Shard]) -> list[Collection[str]]:
    """Return the globals of each shard that has a pickle, whether or not the shard opened."""
    found = []
    for shard in shards:
        outcome = shard.table if shard.table else shard.error
        if outcome is not None and outcome.pickle_globals is not None:
            found.append(outcome.pickle_globals)
    return found


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is str for item in value)
