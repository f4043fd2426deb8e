"""Reads and writes manifests: JSON Lines files with the dtype, shape and digest of each tensor of a checkpoint."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable
from typing import Annotated

import msgspec
from blake3 import blake3

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, NotFoundError, UnsupportedError, UsageError
from ckptool.pipeline import encoding
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.output import open_output
from ckptool.reader.targets import Target
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.registry import open_file
from ckptool.tensors.selection import Shape
from ckptool.text import to_json_lines

VERSION = 1
_HEADER_KEY = "ckptool_manifest"


class _Header(msgspec.Struct):
    """The first line, which gives the version."""

    ckptool_manifest: int


class _NameInBytes(msgspec.Struct):
    """A name that is not UTF-8."""

    base64: bytes


class ManifestEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """The line of one tensor."""

    name: str | _NameInBytes
    dtype: str
    shape: Shape
    digest: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")] | None
    """None for a tensor whose values cannot be decoded."""
    reads_as: str | None = None
    """The dtype of the digested bytes, where it is not the stored one."""


_decode_entry = msgspec.json.Decoder(ManifestEntry).decode


def read_manifest(path: str) -> dict[str, ManifestEntry]:
    """Return the entries of the manifest at `path`, by tensor name."""
    file = open_file(path)
    if not file.exists:
        raise NotFoundError("no such manifest", path=path)
    if not _is_manifest(path):
        raise UnsupportedError("this is not a ckptool manifest", path=path, hint="verify writes one with `save=`.")
    limits.require_within(file.size, limits.MAX_HEADER_BYTES, "bytes", path)
    entries: dict[str, ManifestEntry] = {}
    has_seen_header = False
    line_number = 1
    try:
        data = file.read(0, file.size)
        lines = io.StringIO(data.decode(json.detect_encoding(data)), newline=None)
        for line_number, line in enumerate(lines, 1):  # noqa: B007 (the error below names the line)
            if not line.strip():
                continue
            if has_seen_header:
                _add_entry(entries, line)
            else:
                _require_known_version(line, path)
                has_seen_header = True
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CorruptError(f"the manifest is damaged at line {line_number} ({error})", path=path) from error
    return entries


def require_savable(engine: Engine, path: str, targets: list[Target]) -> None:
    """Raise unless `targets` mean one checkpoint, and its manifest can be written to `path`."""
    shard_lists = set()
    input_files: list[File] = []
    for target in targets:
        try:
            sources = target.find_sources(target.new_store())
            shard_lists |= {source.shards for source in sources}
            if len(sources) == 1:
                input_files += target.open().iter_protected_files()
        except CkptoolError as error:
            engine.raise_if_fatal(error)  # Any other error comes again, and gets its row in the report.
    if len(shard_lists) > 1:
        raise UsageError(f"a manifest is of one checkpoint, not of {len(shard_lists)}", path=path)
    refuse_overwriting(path, inputs=input_files)
    folder = os.path.dirname(path)
    if folder and not LOCAL.is_folder(folder):
        raise UsageError("its folder does not exist", path=path)


def save_manifest(engine: Engine, path: str, entries: Iterable[ManifestEntry], *, force: bool) -> None:
    """Write a manifest to `path`, as the job's output."""
    with open_output(path, engine.journal, force=force) as output:
        output.write(0, _encode_manifest(entries))


def compute_fingerprint(entries: dict[str, ManifestEntry]) -> str:
    """Return a short digest by which a saved state knows a manifest's entries again.

    Released states hold the digest of exactly this text, so it must not change.
    """
    described = []
    for name, entry in entries.items():
        fields = (
            f"name={entry.name!r}, dtype={entry.dtype!r}, shape={entry.shape!r}, "
            f"digest={entry.digest!r}, reads_as={entry.reads_as!r}"
        )
        described.append(f"{name!r}: Listed({fields})")
    return blake3(encoding.encode("{" + ", ".join(described) + "}")).hexdigest(8)


def _encode_manifest(entries: Iterable[ManifestEntry]) -> bytes:
    """Return the bytes of a manifest."""
    return b'{"%s": %d}\n' % (_HEADER_KEY.encode(), VERSION) + to_json_lines(list(entries))


def _is_manifest(path: str) -> bool:
    """Return whether the file begins as a manifest does, in UTF-8 or as an editor on Windows may have saved it."""
    file = open_file(path)
    head = file.read(0, min(file.size, 1024))
    return _HEADER_KEY in head.decode(json.detect_encoding(head), "replace")


def _require_known_version(header_line: str, path: str) -> None:
    version = msgspec.json.decode(header_line, type=_Header).ckptool_manifest
    if version != VERSION:
        cause = f"the manifest has version {version}, and this ckptool reads version {VERSION}"
        raise UnsupportedError(cause, path=path, hint="Upgrade ckptool.")


def _add_entry(entries: dict[str, ManifestEntry], line: str) -> None:
    entry = _decode_entry(line)
    name = entry.name if isinstance(entry.name, str) else entry.name.base64.decode(errors="surrogateescape")
    if name in entries:
        raise ValueError(f'it lists "{name}" twice')
    entries[name] = entry
