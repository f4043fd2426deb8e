"""Records the globals of pickles in which ckptool looks for no tensors, but which torch would run all the same."""

from __future__ import annotations

from contextlib import suppress

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.detection import Probe
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.patterns import compile_lazily
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.tables.pickle_globals import PickleGlobals, list_dangerous_globals, warn_of_dangerous_globals

_PICKLE_START = compile_lazily(rb"\x80[\x02-\x05]|[(\]}]|c[\w.]+\n")
_MAX_PARSED_BYTES = 16 * 1024**2
_MAX_TAR_MEMBERS = 8


def record_globals(source: ByteSource, found_globals: PickleGlobals, max_parsed_bytes: int = _MAX_PARSED_BYTES) -> None:
    """Add to `found_globals` the globals of the pickle with which `source` starts, as far as it can be parsed."""
    with suppress(CorruptError, UnsupportedError):
        Unpickler(source, found_globals, max_parsed_bytes).load()


def record_tar_globals(source: ByteSource, found_globals: PickleGlobals) -> None:
    """Add to `found_globals` the globals of the first pickle in each member of torch's tar container."""
    import tarfile

    with suppress(tarfile.TarError, CorruptError, ValueError), tarfile.open(fileobj=source.stream(), mode="r:") as tar:
        for _ in range(_MAX_TAR_MEMBERS):
            member = tar.next()
            if member is None:
                break
            record_globals(SubSource(source, member.offset_data, member.size), found_globals)


def warn_if_dangerous_pickle(probe: Probe) -> None:
    """Warn if a file of no known format is a pickle with dangerous globals."""
    if _PICKLE_START.match(probe.head):
        found_globals = PickleGlobals()
        record_globals(probe.file, found_globals)
        warn_of_dangerous_globals(probe.file.path, list_dangerous_globals(found_globals))
