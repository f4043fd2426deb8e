import inspect
import os
from functools import cache

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

import ckptool
from ckptool.storage import local
from ckptool.tables import checksums
from tests.support.jobs import in_steps

settings.register_profile("tests", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("tests")

SLOW_MODULES = ("subprocess", "multiprocessing", "distributed", "tracemalloc", "tests.torture")
SLOW_MODULES += tuple(f"tests.support.{name}" for name in ("browsing", "faults", "scenarios", "servers"))
"""They start processes, servers or the full screen, trace memory, or inject faults."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts processes or servers, or injects faults")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test that generates cases, or stops a job or uses a slow module through any helper or fixture."""
    for item in items:
        fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
        if is_hypothesis_test(item.function) or any(map(is_slow, [item.function, *fixtures])):
            item.add_marker(pytest.mark.slow)


@cache
def is_slow(function):
    seen, pending = set(), [function]
    while pending:
        used = pending.pop()
        module = used.__name__ if inspect.ismodule(used) else getattr(used, "__module__", None) or ""
        if module.startswith(SLOW_MODULES) or used is in_steps:
            return True
        if module.startswith("tests.") and id(used) not in seen:
            seen.add(id(used))
            if inspect.isclass(used):
                pending += filter(inspect.isfunction, vars(used).values())
            elif inspect.isfunction(used := inspect.unwrap(used)):
                pending += [used.__globals__[name] for name in names_in(used.__code__) if name in used.__globals__]
    return False


def names_in(code):
    """The names that some code uses, in its lambdas and comprehensions too."""
    return set(code.co_names).union(*map(names_in, filter(inspect.iscode, code.co_consts)))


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
    owner, name = (os, "preadv") if hasattr(os, "preadv") else (local, "_seek_and_read")
    real = getattr(owner, name)

    def counting(descriptor, buffers, offset):
        sizes.append(real(descriptor, buffers, offset))
        return sizes[-1]

    monkeypatch.setattr(owner, name, counting)
    return sizes
