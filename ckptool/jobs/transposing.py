"""Decides which tensors `transpose=` applies to."""

from collections.abc import Iterable, Mapping

from ckptool.jobs.unused_options import report_unused
from ckptool.tensors.names import glob_matcher
from ckptool.tensors.selection import Shape


def find_transposed(globs: Iterable[str], shapes: Mapping[str, Shape], path: str, *, strict: bool = False) -> set[str]:
    """Return the names that match a glob and have two axes to swap. `path` is the checkpoint's, for messages."""
    found = set()
    for glob in globs:
        matches = glob_matcher(glob)
        names = {name for name, shape in shapes.items() if len(shape) >= 2 and matches(name)}
        if not names:
            report_unused(f'`transpose=` "{glob}" matches no tensor with two axes or more', path, strict=strict)
        found |= names
    return found
