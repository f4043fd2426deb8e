"""Ties a job's output to its saved state, so that what its runs write joins exactly.

`storage/outputs/` does the writing, syncing and renaming.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, BinaryIO, Self

from msgspec import Meta

from ckptool import notes
from ckptool.errors import CkptoolError
from ckptool.pipeline.encoding import Count
from ckptool.pipeline.journal import Journal
from ckptool.storage.local import LOCAL
from ckptool.storage.outputs.staged import (
    FileOutput,
    FileStamp,
    FolderContents,
    FolderOutput,
    LostOutputError,
    StagedOutput,
    Staging,
    refuse_existing_file,
)
from ckptool.storage.outputs.stream import DeviceOutput, StreamOutput, is_device

_TOKEN_TYPE: Any = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}\Z")]
_COUNT_TYPE: Any = Count


class JournaledOutput:
    """An output whose length is saved with the job. It passes over the bytes that an earlier run has written.

    Leaving its `with` block publishes the output, or abandons it if the block raised.
    """

    def __init__(self, output: StreamOutput, journal: Journal, total_bytes: int | None = None) -> None:
        self._output = output
        self._journal = journal
        self._total_bytes = total_bytes
        journal.store_on_every_save("output", self._sync_and_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._abandon()
            return
        try:
            self._finish()
        except BaseException:
            self._abandon()
            raise

    @property
    def is_staged(self) -> bool:
        """Whether it is a file or a folder that gets its name at the end, and not a stream."""
        return isinstance(self._output, StagedOutput)

    def write(self, position: int, data: bytes | memoryview) -> None:
        """Write `data`, which belongs at byte `position` of the whole output."""
        written_bytes = self._output.accepted_bytes - position
        is_past_the_end = self._total_bytes is not None and position + len(data) > self._total_bytes
        if written_bytes < 0 or is_past_the_end:
            raise self._journal.damage_error("its results do not match its output")
        self._output.write(memoryview(data)[written_bytes:])

    def _finish(self) -> None:
        self._output.seal()
        if isinstance(self._output, StagedOutput):
            # The stamps are saved first, so that a run that is killed after the rename knows the output for its own.
            self._journal.store("output.whole", self._output.read_stamps())
        self._journal.save()
        self._output.publish()

    def _abandon(self) -> None:
        is_resumable = self._journal.file is not None
        if is_resumable:
            # The caller may close its stream before the last save. If this flush fails, that save raises the error.
            with suppress(CkptoolError, BrokenPipeError):
                self._output.flush(durable=True)
        self._output.abandon(keep_partial=is_resumable and self._output.accepted_bytes > 0)

    def _sync_and_count(self) -> int:
        """Return how many bytes are written, once they are durable: a state never counts bytes that may be lost."""
        self._output.flush(durable=True)
        return self._output.accepted_bytes


def refuse_existing_output(path: str, journal: Journal, *, force: bool) -> None:
    """Raise if `open_output` would refuse to replace `path`. This is for a job that opens its output after its work."""
    if not is_device(path):
        refuse_existing_file(path, _load_staging(journal, force))


def open_output(target: str | BinaryIO, journal: Journal, *, force: bool) -> JournaledOutput:
    """Open a file, a device or the caller's stream, and continue it where an earlier run stopped.

    Only `force` lets it replace a file, be that there now or by the time that the output is whole.
    """
    if isinstance(target, str) and not is_device(target):
        with _refusing_lost_output(journal):
            return JournaledOutput(FileOutput(target, _load_staging(journal, force)), journal)
    accepted_bytes = journal.load("output", _COUNT_TYPE)
    if accepted_bytes is None:
        accepted_bytes = 0
    else:
        notes.note(f"resuming at output byte {accepted_bytes}")
    if isinstance(target, str):
        return JournaledOutput(DeviceOutput(target, accepted_bytes), journal)
    return JournaledOutput(StreamOutput(target, "the output", accepted_bytes), journal)


def open_folder_output(path: str, journal: Journal, contents: FolderContents, *, force: bool) -> JournaledOutput:
    """Open a folder whose files are written as one stream, and continue it where an earlier run stopped."""
    with _refusing_lost_output(journal):
        folder = FolderOutput(path, contents, _load_staging(journal, force))
    return JournaledOutput(folder, journal, total_bytes=sum(contents.sizes.values()))


def _load_staging(journal: Journal, force: bool) -> Staging:
    token = journal.load("token", _TOKEN_TYPE)
    if token is None:
        token = _make_token(journal)
        journal.store("token", token)
    return Staging(
        token=token,
        state_path=journal.file.path if journal.file else None,
        accepted_bytes=journal.load("output", _COUNT_TYPE) or 0,
        sealed_stamps=journal.load("output.whole", list[FileStamp]) or [],
        force=force,
    )


def _make_token(journal: Journal) -> str:
    """Return the same token for every run of one state, so that a restart reuses a partial file and leaves none."""
    if journal.file is None:
        return os.urandom(4).hex()
    from blake3 import blake3

    return blake3(os.fsencode(LOCAL.normalise(journal.file.path))).hexdigest(4)


@contextmanager
def _refusing_lost_output(journal: Journal) -> Iterator[None]:
    try:
        yield
    except LostOutputError as error:
        raise journal.refusal_error(error.cause) from error
