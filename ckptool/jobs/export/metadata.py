"""Decides the metadata of an export: the source's own, with the user's keys set over it."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec

from ckptool import notes
from ckptool.errors import UsageError, join_abridged
from ckptool.jobs.export.destination import Destination
from ckptool.reader.checkpoint import Checkpoint
from ckptool.writers.safetensors import DEFAULT_METADATA, is_utf8

_FORMATS_OF_TRANSFORMERS = ("pt", "tf", "flax", "mlx")
_SHARDING_KEYS = ("DCP_SHARDING_INFO", "DCP_VERSION")
"""These say which part of each tensor a rank's file holds, so a reader would misplace the exported ones."""
_QUANTIZATION_KEYS = ("_quantization_metadata", "quantization_config")
_HASH_KEY = re.compile(
    r"""sshs_\w*hash | modelspec\.hash_\w+
    | ((model|file|weights?|tensors?|data|content|payload)[._-])?
      (hash|checksum|digest|sha-?\d+|md5|blake[23]\w?|crc32c?|xxh\w*|autov[123])([._-](hash|sum|checksum|sha\d+))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""A hash of the file's own bytes. One of another file, such as `ss_sd_model_hash` of a LoRA's base, still holds."""
_MAX_KEYS_IN_MESSAGE = 4


def check_metadata(metadata: Mapping[str, str] | None, destination: Destination) -> dict[str, str]:
    """Return the keys that the user sets, or raise if the output cannot hold them."""
    checked = dict(metadata or {})
    if checked and destination.format == "npz":
        raise UsageError("npz cannot hold metadata", hint="Leave out `metadata=`, or write safetensors.")
    for key, value in checked.items():
        if not all(isinstance(text, str) and is_utf8(text) for text in (key, value)):
            raise UsageError(f"`metadata=` takes only text as keys and values, and not {key!r}: {value!r}")
    return checked


def plan_metadata(
    checkpoint: Checkpoint,
    destination: Destination,
    given: Mapping[str, str],
    *,
    keeps_source: bool,
    keeps_hashes: bool = False,
) -> dict[str, str]:
    """Return the metadata for each of the output's files.

    `keeps_hashes` is for an export that an earlier version began, whose headers must keep their length.
    """
    kept = _read_source_metadata(checkpoint) if keeps_source else {}
    if destination.format == "npz":
        if keys := [f'"{key}"' for key in kept if key not in DEFAULT_METADATA]:
            notes.note(f"npz cannot hold metadata, so this is left out: {join_abridged(keys, _MAX_KEYS_IN_MESSAGE)}")
        return {}
    if checkpoint.catalog().quantization:
        kept = {key: value for key, value in kept.items() if key not in _QUANTIZATION_KEYS}
        if kept.get("format") == "mlx":  # Dequantized weights have the names and layouts of transformers.
            del kept["format"]
    if destination.is_folder and kept.get("format") not in _FORMATS_OF_TRANSFORMERS:
        kept.pop("format", None)
    if not keeps_hashes:  # Even a plain export lays the bytes out anew.
        kept = {key: value for key, value in kept.items() if not _HASH_KEY.fullmatch(key)}
    return {**DEFAULT_METADATA, **kept, **given}


def _read_source_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the metadata of the checkpoint's safetensors files. Where shards differ, the first counts."""
    metadata: dict[str, str] = {}
    for table in checkpoint.catalog().tables:
        if table.format != "safetensors":
            continue
        for key, value in table.read_metadata().items():
            if key not in metadata and key not in _SHARDING_KEYS:
                # Some writers store numbers or objects, which the safetensors library refuses to read.
                metadata[key] = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return metadata
