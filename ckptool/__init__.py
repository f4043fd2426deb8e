"""Look inside any ML checkpoint without its framework.

The names in `__all__` are stable, and so are the types that jobs return, such as `ckptool.ScanRow`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptool.jobs import notebook_display as _notebook_display
from ckptool.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from ckptool.api import read, show, trend
    from ckptool.errors import (
        ChangedError,
        CkptoolError,
        ClusterError,
        CorruptError,
        MissingError,
        NotFoundError,
        QueueClosedError,
        SelectionError,
        StateError,
        StoppedError,
        StorageError,
        UnsupportedError,
        UsageError,
    )
    from ckptool.formats.detection import Format as Format
    from ckptool.formats.detection import Probe as Probe
    from ckptool.formats.registry import open_function_for
    from ckptool.jobs.diff import DiffRow as DiffRow
    from ckptool.jobs.diff import diff
    from ckptool.jobs.export import ExportRow as ExportRow
    from ckptool.jobs.export import export
    from ckptool.jobs.fit import Misfit as Misfit
    from ckptool.jobs.folds import Histogram as Histogram
    from ckptool.jobs.info import Adapter as Adapter
    from ckptool.jobs.info import Info as Info
    from ckptool.jobs.info import InfoRow as InfoRow
    from ckptool.jobs.info import Model as Model
    from ckptool.jobs.info import OptimizerState as OptimizerState
    from ckptool.jobs.info import Totals as Totals
    from ckptool.jobs.info import Training as Training
    from ckptool.jobs.info import info
    from ckptool.jobs.ls import LsRow as LsRow
    from ckptool.jobs.ls import PieceRow as PieceRow
    from ckptool.jobs.ls import ls
    from ckptool.jobs.report import Report as Report
    from ckptool.jobs.scan import ScanRow as ScanRow
    from ckptool.jobs.scan import scan
    from ckptool.jobs.scan.notable_rows import NotableRows as NotableRows
    from ckptool.jobs.show import Picture as Picture
    from ckptool.jobs.trend.verdict import TrendRow as TrendRow
    from ckptool.jobs.trend.verdict import TrendStep as TrendStep
    from ckptool.jobs.verify import VerifyRow as VerifyRow
    from ckptool.jobs.verify import verify
    from ckptool.pipeline.engine import Run
    from ckptool.pipeline.memory_cache import MemoryCache
    from ckptool.pipeline.record_reader import RecordReader
    from ckptool.pipeline.typed_queue import TypedQueue
    from ckptool.reader.cache import ReaderCache, open
    from ckptool.reader.checkpoint import Checkpoint
    from ckptool.reader.tensor import Tensor
    from ckptool.storage.files import File as File
    from ckptool.tables.pickle_globals import PickleReport as PickleReport
    from ckptool.tables.pieces import StridedPiece as StridedPiece
    from ckptool.tables.table import Entry, Piece, Table

__all__ = [
    "ChangedError",
    "Checkpoint",
    "CkptoolError",
    "ClusterError",
    "CorruptError",
    "Entry",
    "MemoryCache",
    "MissingError",
    "NotFoundError",
    "Piece",
    "QueueClosedError",
    "ReaderCache",
    "RecordReader",
    "Run",
    "SelectionError",
    "StateError",
    "StoppedError",
    "StorageError",
    "Table",
    "Tensor",
    "TypedQueue",
    "UnsupportedError",
    "UsageError",
    "diff",
    "export",
    "info",
    "ls",
    "open",
    "open_function_for",
    "read",
    "scan",
    "show",
    "trend",
    "verify",
]

# Each name is imported on first use, so that a command pays only for what it needs.
_NAMES_OF_MODULE = {
    "api": ["read", "show", "trend"],
    "errors": [name for name in __all__ if name.endswith("Error")],
    "formats.detection": ["Format", "Probe"],
    "tables.pickle_globals": ["PickleReport"],
    "tables.pieces": ["StridedPiece"],
    "formats.registry": ["open_function_for"],
    "tables.table": ["Entry", "Piece", "Table"],
    "jobs.diff": ["diff", "DiffRow"],
    "jobs.export": ["export", "ExportRow"],
    "jobs.folds": ["Histogram"],
    "jobs.fit": ["Misfit"],
    "jobs.info": ["info", "Adapter", "Info", "InfoRow", "Model", "OptimizerState", "Totals", "Training"],
    "jobs.scan.notable_rows": ["NotableRows"],
    "jobs.ls": ["ls", "LsRow", "PieceRow"],
    "jobs.report": ["Report"],
    "jobs.scan": ["scan", "ScanRow"],
    "jobs.show": ["Picture"],
    "jobs.trend.verdict": ["TrendRow", "TrendStep"],
    "jobs.verify": ["verify", "VerifyRow"],
    "pipeline.memory_cache": ["MemoryCache"],
    "pipeline.record_reader": ["RecordReader"],
    "pipeline.engine": ["Run"],
    "pipeline.typed_queue": ["TypedQueue"],
    "reader.cache": ["ReaderCache", "open"],
    "reader.checkpoint": ["Checkpoint"],
    "reader.tensor": ["Tensor"],
    "storage.files": ["File"],
}


def _load_notebook_renderer() -> _notebook_display.Renderer:
    from ckptool.render import notebook

    return notebook


_notebook_display.set_renderer_loader(_load_notebook_renderer)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_OF_MODULE.items():
            if name in names:
                return getattr(import_module(f"ckptool.{module}"), name)
        raise AttributeError(f"module 'ckptool' has no attribute {name!r}")

    def __dir__() -> list[str]:
        public_names = ["__version__"]
        for names in _NAMES_OF_MODULE.values():
            public_names += names
        return public_names
