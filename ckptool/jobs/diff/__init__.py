"""`diff` says what changed between two checkpoints, by value or by names and shapes alone."""

from ckptool.jobs.diff.job import diff
from ckptool.jobs.diff.row import DiffRow

__all__ = ["DiffRow", "diff"]
