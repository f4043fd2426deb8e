"""Tells the user of a checkpoint's known damage, whichever tensors a job reads, and of options that match no tensor.

Such an option is most often a slip. An export is `strict` and refuses it, since its output would not be what was asked
for. A job that only looks reports truly on what it did examine, and one set of options often serves many models, so it
only says so.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ckptool import notes
from ckptool.errors import CkptoolError, MissingError, UnsupportedError, UsageError, group_errors, identify_fault
from ckptool.reader.checkpoint import Checkpoint, Namespace
from ckptool.tensors.names import glob_matcher, is_glob, natural_order

_MAX_WARNINGS = 3


def list_damage(checkpoint: Checkpoint) -> list[CkptoolError]:
    """Return the problems of the shards that are open, and an error for each tensor that is lost with them."""
    catalog = checkpoint.open_catalog
    problems = catalog.list_problems()
    losses = [catalog.lost[name].for_tensor(name) for name in natural_order(catalog.lost)]
    # Where the listing is a file of its own, as in TensorFlow, the tensors of a missing data file are still listed.
    missing_files = {error.path: error for error in problems if isinstance(error, MissingError) and not error.tensor}
    if missing_files:
        for name in natural_order(catalog.entries):
            paths = dict.fromkeys(piece.file for piece in catalog.entries[name].pieces)
            losses += [missing_files[path].for_tensor(name) for path in paths if path in missing_files]
    return problems + losses


def warn_of_damage(checkpoint: Checkpoint, reported: Iterable[CkptoolError] = ()) -> None:
    """Log a warning for the known damage, except for the faults of which the job has `reported` an error."""
    warn_of_unreported(list_damage(checkpoint), reported)


def warn_of_unreported(damage: Iterable[CkptoolError], reported: Iterable[CkptoolError]) -> None:
    """Do what `warn_of_damage` does, for a job that has listed the damage already."""
    errors = drop_reported(damage, reported)
    warn_of_errors("the checkpoint is damaged", [error for error in errors if not _is_refusal(error)])
    warn_of_errors("not every tensor can be read", filter(_is_refusal, errors))


def _is_refusal(error: CkptoolError) -> bool:
    return error.tensor is not None and isinstance(error, UnsupportedError)


def warn_of_errors(heading: str, errors: Iterable[CkptoolError]) -> None:
    """Give a warning for each of the first few faults among `errors`."""
    faults = group_errors(errors)
    for fault in faults[:_MAX_WARNINGS]:
        notes.warn(f"{heading}: {fault}")
    if len(faults) > _MAX_WARNINGS:
        notes.warn(f"{heading}: {len(faults) - _MAX_WARNINGS:,} more faults, which verify lists")


@contextmanager
def counting_lost_tensors(checkpoint: Checkpoint) -> Iterator[None]:
    """If the block raises the error of a missing file, add to it how many tensors that file held."""
    try:
        yield
    except MissingError as error:
        fault = identify_fault(error)
        names = {other.tensor for other in list_damage(checkpoint) if other.tensor and identify_fault(other) == fault}
        if len(names) < 2:
            raise
        counted = error.for_tensor(error.tensor)
        counted.cause += f"; this affects {len(names):,} tensors"
        raise counted from error.__cause__


def drop_reported(errors: Iterable[CkptoolError], reported: Iterable[CkptoolError]) -> list[CkptoolError]:
    """Return those of `errors` whose fault is not that of a `reported` error too."""
    reported_faults = {identify_fault(error) for error in reported}
    return [error for error in errors if identify_fault(error) not in reported_faults]


def report_unused(cause: str, path: str, *, strict: bool, hint: str | None = None) -> None:
    """Raise the error for an option that does nothing if `strict` is set, and otherwise log it."""
    error = UsageError(cause, path=path, hint=hint)
    if strict:
        raise error
    notes.warn(str(error))


def warn_of_unused_excludes(globs: Iterable[str], names: Namespace, *, strict: bool = False) -> list[str]:
    """Report each of the globs that matches none of the names, and return the other globs."""
    used_globs = []
    for glob in globs:
        all_names = [*names, *names.lost]
        matches = glob_matcher(glob)
        if any(matches(name) for name in all_names):
            used_globs.append(glob)
            continue
        is_part_of_a_name = not is_glob(glob) and any(glob in name for name in all_names)
        hint = f'A glob must match a whole name, as "*{glob}*" would.' if is_part_of_a_name else None
        report_unused(f'`exclude=` "{glob}" matches no tensor', names.path, strict=strict, hint=hint)
    return used_globs


def require_used_excludes(globs: Iterable[str], names: Namespace) -> None:
    """Raise if one of the globs matches none of the names."""
    warn_of_unused_excludes(globs, names, strict=True)
