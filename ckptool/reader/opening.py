"""Opens one shard of a checkpoint through its format. A caller's open function counts as a format too."""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec.structs import replace

from ckptool.assembly.catalog import Shard
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe, diagnose_failed_download
from ckptool.storage.files import File
from ckptool.storage.registry import open_as_archive
from ckptool.tables.checksums import CRC32, Checksum
from ckptool.tables.table import OpenFunction, Table


def choose_format(source: Source, open_function: OpenFunction | None) -> Format:
    """Return the format that opens the shards of `source`: the caller's function, or else what discovery found."""
    if open_function is not None:
        return Format("custom", open=lambda file: open_function(file.path), sniff=lambda probe: True)
    if source.format is None:
        return Format("unknown", open=_refuse_unknown_format, sniff=lambda probe: True)
    return registry.format_named(source.format)


def _refuse_unknown_format(file: File) -> Table:
    raise registry.unknown_format_error(Probe(file))


def open_shard(file: File, format: Format) -> Shard:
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
