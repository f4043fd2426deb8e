"""`verify` says whether a checkpoint is intact, by its structure, its own checksums and a manifest."""

from ckptool.jobs.verify.job import VerifyRow, verify

__all__ = ["VerifyRow", "verify"]
