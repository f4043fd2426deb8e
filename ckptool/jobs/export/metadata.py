"""Decides the metadata of an export: the source's own, with the user's keys set over it."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec

from ckptool import notes
from ckptool.errors import UsageError, join_abridged
from ckptool.jobs.export.request import Destination, Request
from ckptool.reader.checkpoint import Checkpoint
from ckptool.writers.writer import is_utf8

_DEFAULT_METADATA = {"format": "pt"}
"""`transformers` refuses a file whose metadata has no `format`."""
_FORMATS_OF_TRANSFORMERS = ("pt", "tf", "flax", "mlx")
_SHARDING_KEYS = ("DCP_SHARDING_INFO", "DCP_VERSION")
"""These say which part of each tensor a rank's file holds, so a reader would misplace the exported ones."""
_QUANTIZATION_KEYS = ("_quantization_metadata", "quantization_config")
_HASH_KEY = re.compile(
    r"""sshs_\w*hash | modelspec\.hash_\w+
    | ((model|file|weights?|tensors?|data|content|payload|state_?dict|safetensors?|checkpoint|ckpt|param(eter)?s)[._-])*
      (hash(es)?|checksums?|digests?|sha-?\d+|md5|blake[23]\w?|crc32c?|xxh\w*|autov[123])
      ([._-]?(hash(es)?|sums?|checksums?|sha\d+))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""A hash of the file's own bytes. One of another file, such as `ss_sd_model_hash` of a LoRA's base, still holds."""
_MAX_KEYS_IN_MESSAGE = 4


def check_metadata(metadata: Mapping[str, str] | None, destination: Destination) -> dict[str, str]:
    """Return the keys that the user sets, or raise if the output cannot hold them."""
    checked = dict(metadata or {})
    if checked and not destination.writer.holds_metadata:
        hint = "Leave out `metadata=`, or write safetensors."
        raise UsageError(f"{destination.writer.name} cannot hold metadata", hint=hint)
    for key, value in checked.items():
        if not all(isinstance(text, str) and is_utf8(text) for text in (key, value)):
            raise UsageError(f"`metadata=` takes only text as keys and values, and not {key!r}: {value!r}")
    return checked


def plan_metadata(checkpoint: Checkpoint, request: Request) -> dict[str, str]:
    """Return the metadata for each of the output's files."""
    destination = request.destination
    kept = _read_source_metadata(checkpoint) if request.keeps_metadata else {}
    if not destination.writer.holds_metadata:
        if keys := [f'"{key}"' for key in kept if key not in _DEFAULT_METADATA]:
            listed = join_abridged(keys, _MAX_KEYS_IN_MESSAGE)
            notes.note(f"{destination.writer.name} cannot hold metadata, so this is left out: {listed}")
        return {}
    if checkpoint.catalog().quantization:
        kept = {key: value for key, value in kept.items() if key not in _QUANTIZATION_KEYS}
        if kept.get("format") == "mlx":  # Dequantized weights have the names and layouts of transformers.
            del kept["format"]
    if destination.is_folder and kept.get("format") not in _FORMATS_OF_TRANSFORMERS:
        kept.pop("format", None)
    if not request.keeps_old_plan:  # Even a plain export lays the bytes out anew.
        kept = {key: value for key, value in kept.items() if not _HASH_KEY.fullmatch(key)}
    return {**_DEFAULT_METADATA, **kept, **request.metadata}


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
