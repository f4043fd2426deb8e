"""Writes the manifest of a `verify`, and refuses beforehand what would make that fail or lose a file."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.verify import manifest
from ckptool.jobs.verify.manifest import ManifestEntry
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.output import open_output
from ckptool.reader.targets import Target
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.overwriting import refuse_overwriting


def require_savable(engine: Engine, path: str, targets: list[Target]) -> None:
    """Raise unless `targets` mean one checkpoint, and its manifest can be written to `path`."""
    shard_lists = set()
    input_files: list[File] = []
    for target in targets:
        try:
            sources = target.find_sources(target.new_store())
            shard_lists |= {source.shards for source in sources}
            if len(sources) == 1:
                input_files += target.open().iter_files()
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
        output.write(0, manifest.encode_manifest(entries))
