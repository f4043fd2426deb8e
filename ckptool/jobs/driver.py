"""Takes a job through its checkpoints. A producer opens the next one while the job reads the present one.

`scan` and `verify` call `examine_all`, which pins all their inputs when they begin, and refuses to go on with a file
that has changed. The steps of `trend` come and go, so it calls `examine_one` for each, and one that is rewritten is
begun afresh. Either way the work is an `Examiner`'s: the `Scanner` of `scan/job.py`, or its like in `verify/job.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, TypeAlias

from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, NotFoundError
from ckptool.jobs.report import FailedRow, Report, RowT
from ckptool.jobs.warnings import warn_of_unused_excludes
from ckptool.pipeline import encoding, inputs
from ckptool.pipeline.encoding import SavedError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.inputs import PinnedInput
from ckptool.pipeline.migrations.refusals import require_continuable
from ckptool.pipeline.typed_queue import produce_in_background
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import Target
from ckptool.storage.registry import open_store
from ckptool.storage.store import Store

Opened: TypeAlias = Checkpoint | CkptoolError
"""An open checkpoint, or the reason why it did not open."""
_Turn: TypeAlias = tuple[PinnedInput, Opened]

QUEUED_CHECKPOINTS = 1
"""With the one that is being read and the one that is being opened, three listings are in memory at most."""


class Examiner(Generic[RowT]):
    """What a job does with one checkpoint."""

    row_type: type[RowT]
    needs_every_shard = True
    """Whether it examines more than the selected tensors, and so opens even the shards that hold none of them."""

    def __init__(self, engine: Engine, selectors: Selectors) -> None:
        self.engine = engine
        self.selectors = selectors
        self.wanted_names = [] if self.needs_every_shard else selectors.wanted_names
        self._last_selection: tuple[Checkpoint, list[Selected]] | None = None
        self._excludes_without_warning = list(selectors.exclude)

    def find(self, target: Target, store: Store) -> Sequence[Source | CkptoolError]:
        """Return the checkpoints that one of the job's arguments means, and any faults that the search has shown."""
        return target.find_sources(store, self.wanted_names)

    def tell_notes(self, checkpoint: Checkpoint) -> None:
        """Give the notes and warnings that are due before a checkpoint is examined."""
        checkpoint.tell_notes()
        self._excludes_without_warning = warn_of_unused_excludes(self._excludes_without_warning, checkpoint)

    def estimate_bytes(self, checkpoint: Checkpoint) -> int:
        """Return about how many bytes `examine` will read."""
        raise NotImplementedError

    def examine(self, key: str, label: str, checkpoint: Checkpoint) -> list[RowT | FailedRow[RowT]]:
        """Return the rows of one checkpoint, which call it `label`. The keys of its folds must start with `key`."""
        raise NotImplementedError

    def make_failed_row(self, label: str, error: CkptoolError, name: str | None = None) -> FailedRow[RowT]:
        """Return the row of a checkpoint that failed as a whole, or of its tensor `name`."""
        raise NotImplementedError

    def select(self, checkpoint: Checkpoint) -> list[Selected]:
        """Return the selected tensors. The last answer is kept, since a checkpoint is estimated and then examined."""
        if self._last_selection is None or self._last_selection[0] is not checkpoint:
            self._last_selection = (checkpoint, self.resolve(checkpoint))
        return self._last_selection[1]

    def resolve(self, checkpoint: Checkpoint) -> list[Selected]:
        """Match the selectors against a checkpoint, for `select`."""
        return self.selectors.resolve(checkpoint)


class Driver(Generic[RowT]):
    """The loop that gives checkpoints to an examiner in turn. One that fails gets a row, and the job goes on."""

    def __init__(self, examiner: Examiner[RowT], targets: list[Target]) -> None:
        self._examiner = examiner
        self._targets = targets
        self._engine = examiner.engine
        self._journal = examiner.engine.journal
        self._wanted_names = examiner.wanted_names
        self._inputs: list[PinnedInput] = []
        self._finished: dict[int, list[RowT | FailedRow[RowT]]] = {}
        """The rows of each finished checkpoint, by its number among the inputs."""
        self._work_key: str | None = None
        """The prefix under which the journal has the folds of the latest checkpoint."""
        self._attempts: Counter[str] = Counter()
        """How often these same files have been examined, so that a second try does not take up the first's folds."""

    def examine_all(self) -> Report[RowT]:
        """Return the rows of every checkpoint that the targets mean. One that is finished is never opened again."""
        turns: Iterator[tuple[PinnedInput, Opened | None]]
        if self._journal.file is None and self._engine.run.progress is None:
            # Nothing needs all the inputs beforehand, so the reading begins as soon as the first checkpoint is open.
            turns = self._iter_found()
        else:
            self._take_up_inputs()
            turns = self._iter_reopened()
        all_rows: list[RowT | FailedRow[RowT]] = []
        finished_bytes = 0
        with produce_in_background(turns, tuple, capacity=QUEUED_CHECKPOINTS) as queued_turns:
            for number, (pinned, opened) in enumerate(queued_turns):
                self._engine.progress.finished_bytes = finished_bytes
                if opened is not None:
                    # A trainer may have rewritten it while it waited. Local files are cheap to look at again.
                    if isinstance(opened, Checkpoint) and opened.store.is_local and opened.has_changed():
                        opened = self._try_reopening(pinned)
                    self._finish(number, self._examine(pinned.name, opened, f"work/{number}/", pinned.nbytes))
                all_rows += self._finished[number]
                finished_bytes += pinned.nbytes
        return Report(all_rows)

    def examine_one(self, label: str, opened: Opened, *, to_come: int) -> Report[RowT]:
        """Return the rows of a checkpoint that is not pinned. The progress expects `to_come` more of its size."""
        if isinstance(opened, CkptoolError):
            return Report(self._report_failure(label, opened))
        try:
            nbytes = self._examiner.estimate_bytes(opened)
            key = self._choose_work_key(opened)
        except CkptoolError as error:
            return Report(self._report_failure(label, error))
        self._engine.progress.total_bytes = self._engine.progress.finished_bytes + nbytes * (1 + to_come)
        return Report(self._examine(label, opened, key, nbytes))

    def keep(self, values: dict[str, Any]) -> None:
        """Have the next save of the state write `values`, in place of the work on the latest checkpoint."""
        self._journal.store_all(values)
        if self._work_key:
            self._journal.drop(self._work_key)

    def reopen(self, number: int) -> Checkpoint:
        """Open a pinned checkpoint, and refuse the state unless its files are unchanged."""
        return self._reopen(self._inputs[number])

    def _examine(self, label: str, opened: Opened, key: str, nbytes: int) -> list[RowT | FailedRow[RowT]]:
        """Return the rows of one checkpoint, and save the work under `key`. `nbytes` is 0 if it is not yet known."""
        if isinstance(opened, CkptoolError):
            return self._report_failure(label, opened)
        self._work_key = key
        try:
            require_continuable(self._journal, opened)
            self._examiner.tell_notes(opened)
            self._engine.start_checkpoint(nbytes or self._examiner.estimate_bytes(opened))
            rows = self._examiner.examine(key, label, opened)
            inputs.require_local_files_unchanged(opened)
        except CkptoolError as error:
            return self._report_failure(label, error)
        return rows

    def _report_failure(self, label: str, error: CkptoolError) -> list[RowT | FailedRow[RowT]]:
        self._engine.raise_if_fatal(error)
        return [self._examiner.make_failed_row(label, error)]

    def _choose_work_key(self, checkpoint: Checkpoint) -> str:
        """Return a key that depends on the files' contents, so that a rewritten checkpoint is begun afresh."""
        if self._journal.file is None:
            return "work/"
        import hashlib  # It loads OpenSSL, which costs 4 MB.

        digest = hashlib.sha256(encoding.encode(inputs.take_fingerprints(checkpoint))).hexdigest()[:32]
        self._attempts[digest] += 1
        return f"work/{digest}-{self._attempts[digest]}/"

    def _take_up_inputs(self) -> None:
        """Pin the inputs if this run is the first. If not, load what is finished, and check that the rest is intact."""
        self._inputs = self._journal.load("inputs", list[PinnedInput]) or []
        if any(pinned.argument >= len(self._targets) for pinned in self._inputs):
            raise self._journal.damage_error("its inputs do not match its job")
        for number, pinned in enumerate(self._inputs):
            if (rows := self._load_rows(number)) is not None:
                self._finished[number] = rows
            else:
                inputs.require_pinned_files(self._journal, open_store(pinned.name), pinned)
        if not self._inputs:
            for pinned, opened in self._iter_found():
                self._pin(pinned, opened)
            self._journal.store("inputs", self._inputs)
        self._engine.progress.total_bytes = sum(pinned.nbytes for pinned in self._inputs)

    def _pin(self, pinned: PinnedInput, opened: Opened) -> None:
        """Add a checkpoint to the inputs, without keeping it open. One that fails is finished already."""
        if isinstance(opened, Checkpoint):
            try:
                if self._journal.file:
                    with opened.store.caching():
                        pinned.fingerprints = inputs.take_fingerprints(opened, self._wanted_names)
                pinned.nbytes = self._examiner.estimate_bytes(opened)
            except CkptoolError as error:
                opened = error
        if isinstance(opened, CkptoolError):
            self._finish(len(self._inputs), self._report_failure(pinned.name, opened))
            pinned = PinnedInput(pinned.name, pinned.argument)
        self._inputs.append(pinned)

    def _iter_found(self) -> Iterator[_Turn]:
        """Find and open each checkpoint that the targets mean, once even if several lead to it."""
        seen_files: set[Hashable] = set()
        earlier_checkpoint = None
        for argument, target in enumerate(self._targets):
            store = target.new_store()
            # The first checkpoint is opened with the answers that finding it brought. They are not kept while this
            # generator waits for its consumer, since they would go stale.
            with store.caching():
                try:
                    sources = _drop_seen(self._examiner.find(target, store), seen_files)
                    first = [self._open(store, argument, source) for source in sources[:1]]
                except CkptoolError as error:
                    if isinstance(error, NotFoundError) and earlier_checkpoint is not None:
                        _suggest_select(error, target.name, earlier_checkpoint)
                    sources = []
                    first = [(PinnedInput(target.name, argument), error)]
            for pinned, opened in first:
                if isinstance(opened, Checkpoint):
                    earlier_checkpoint = opened
                yield pinned, opened
            for source in sources[1:]:
                yield self._open(None, argument, source)

    def _open(self, store: Store | None, argument: int, source: Source | CkptoolError) -> _Turn:
        if isinstance(source, CkptoolError):
            return PinnedInput(source.path or self._targets[argument].name, argument), source
        pinned = PinnedInput(source.name, argument, source)
        try:
            store = store or open_store(source.name)
            return pinned, self._targets[argument].open_source(store, source, self._wanted_names)
        except CkptoolError as error:
            return pinned, error

    def _iter_reopened(self) -> Iterator[tuple[PinnedInput, Opened | None]]:
        """Open each pinned checkpoint. One that is finished comes with None."""
        for number, pinned in enumerate(self._inputs):
            yield pinned, None if number in self._finished else self._try_reopening(pinned)

    def _try_reopening(self, pinned: PinnedInput) -> Opened:
        try:
            return self._reopen(pinned)
        except CkptoolError as error:
            return error

    def _reopen(self, pinned: PinnedInput) -> Checkpoint:
        target = self._targets[pinned.argument]
        return inputs.reopen_pinned(self._journal, open_store(pinned.name), target, pinned, self._wanted_names)

    def _finish(self, number: int, rows: list[RowT | FailedRow[RowT]]) -> None:
        self._finished[number] = rows
        if self._journal.file:
            report = Report(rows)
            values: dict[str, Any] = {f"rows/{number}": report}
            if report.errors:
                values[f"row_errors/{number}"] = [SavedError.from_error(error) for error in report.errors]
            self.keep(values)

    def _load_rows(self, number: int) -> list[RowT | FailedRow[RowT]] | None:
        rows_type: Any = list[self._examiner.row_type]  # type: ignore[name-defined]
        rows = self._journal.load(f"rows/{number}", rows_type)
        if rows is None:
            return None
        errors = iter(self._journal.load(f"row_errors/{number}", list[SavedError]) or ())
        return [FailedRow(row, next(errors).to_error()) if row.error else row for row in rows]


def _suggest_select(error: NotFoundError, name: str, checkpoint: Checkpoint) -> None:
    """Give the error another hint if `name`, which is no checkpoint, would select tensors of an earlier one."""
    if Selectors.of(name, ()).would_match(checkpoint, checkpoint):
        error.hint = f"Each argument is a checkpoint. To choose tensors, use `select={name!r}`."


def _drop_seen(sources: Sequence[Source | CkptoolError], seen_files: set[Hashable]) -> list[Source | CkptoolError]:
    """Return the sources whose files are not in `seen_files`, and add theirs to it."""
    new_sources = []
    for source in sources:
        key = str(source) if isinstance(source, CkptoolError) else source.key
        if key not in seen_files:
            seen_files.add(key)
            new_sources.append(source)
    return new_sources
