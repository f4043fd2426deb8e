"""`verify` says whether a checkpoint is intact, by its structure, its own checksums and a manifest."""

from ckptool.jobs.verify.job import verify
from ckptool.jobs.verify.rows import VerifyRow

__all__ = ["VerifyRow", "verify"]
