import os

import pytest
from hypothesis import HealthCheck, settings

import ckptool
from ckptool.storage import local_reader
from ckptool.tables import checksums

settings.register_profile("tests", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("tests")


@pytest.fixture(autouse=True)
def empty_reader_cache():
    ckptool.ReaderCache.shared().clear()


@pytest.fixture
def as_if_large(monkeypatch):
    """Small fixtures stand for large tensors, whose slices leave their checksums alone."""
    monkeypatch.setattr(checksums, "MAX_SMALL_BYTES", 0)


@pytest.fixture
def reads(monkeypatch):
    """The size of each read that the storage seam makes."""
    sizes = []
    owner, name = (os, "preadv") if hasattr(os, "preadv") else (local_reader, "_seek_and_read")
    real = getattr(owner, name)

    def counting(descriptor, buffers, offset):
        sizes.append(real(descriptor, buffers, offset))
        return sizes[-1]

    monkeypatch.setattr(owner, name, counting)
    return sizes
