"""Deals with an option that matches no tensor, which is most often a slip.

An export is `strict` and refuses it, since its output would not be what was asked for. A job that only looks reports
truly on what it did examine, and one set of options often serves many models, so it only says so.
"""

from collections.abc import Iterable

from ckptool import notes
from ckptool.errors import UsageError
from ckptool.reader.namespace import Namespace
from ckptool.tensors.names import glob_matcher, is_glob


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
