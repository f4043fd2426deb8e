"""Gives the side files of an exported folder the content that fits its weights."""

from __future__ import annotations

import posixpath
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.conventions import CONFIG_NAME, PIPELINE_INDEX_NAME
from ckptool.jobs.export.config import fit_config
from ckptool.jobs.export.side_file_search import SideFiles
from ckptool.storage.documents import encode_ascii_json, read_settings
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource, MemorySource, checksum_error

_CHUNK_BYTES = 4 * 1024 * 1024


class PlannedSideFile(Struct):
    """A file of the exported folder that the export copies, and does not make of tensors."""

    name: str
    """Its path within the folder."""
    source: File | None
    """None for the config that the folder had, which the state keeps."""
    content: ByteSource
    """The source itself, unless the export changes the file."""
    changes: list[str] = []


def prepare_side_files(
    found: SideFiles, catalog: Catalog, models: Mapping[str, Catalog], dtype: str | None
) -> list[PlannedSideFile]:
    """Return the files as the export would write them. `models` has what is exported into each subfolder."""
    side_files = []
    for name, file in found.items():
        _check_crc(file)
        folder, base_name = posixpath.split(name)
        settings: dict[str, Any] = {}
        changes = []
        if base_name == CONFIG_NAME and folder in models:
            settings = read_settings(file)
            model = models[folder]
            is_dequantized = bool(model.quantization)
            changes = fit_config(settings, has_values=is_dequantized, dtype=dtype, new_settings=model.config_changes)
        elif name == PIPELINE_INDEX_NAME:
            settings = read_settings(file)
            for part in catalog.parts:
                if part not in models:
                    settings[part] = [None, None]
                    changes.append(f"{part} is switched off")
        content = MemorySource(file.path, encode_ascii_json(settings)) if changes else file
        side_files.append(PlannedSideFile(name, file, content, changes))
    return side_files


def _check_crc(file: File) -> None:
    """Check the CRC that an archive has for this file alone. One over the whole archive is checked with the weights."""
    if file.stored_crc and file.stored_crc.source.size == file.size:
        crc = 0
        for chunk in iter_chunks(file):
            crc = zlib.crc32(chunk, crc)
        if crc != file.stored_crc.crc:
            raise checksum_error(file.path)


def iter_chunks(content: ByteSource) -> Iterator[bytes]:
    """Yield the bytes of a side file, a few megabytes at a time."""
    for offset in range(0, content.size, _CHUNK_BYTES):
        yield bytes(content.read(offset, min(_CHUNK_BYTES, content.size - offset)))
