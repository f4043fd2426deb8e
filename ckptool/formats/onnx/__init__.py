"""Reads ONNX models. Each is one protobuf message: a graph with its tensors, whose values may lie in other files."""

from __future__ import annotations

from itertools import islice

from ckptool.formats.detection import Format, Probe
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.tables.table import Table

_SUFFIX = ".onnx"
_DATA_FILE = compile_lazily(r"(.+\.onnx)[._]data(_\d+)?")
"""Exporters name the external data of `model.onnx` so: `model.onnx_data`, `model.onnx.data`, `model.onnx_data_1`."""
_IR_VERSION_TAG = b"\x08"
_MAX_LEADING_FIELDS = 256


def open_onnx(file: File) -> Table:
    """Return the table of one ONNX model."""
    from ckptool.formats.onnx.listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    """Look for a model's own fields, up to its graph, since there is no signature."""
    has_suffix = probe.file.path.endswith(_SUFFIX)
    if not has_suffix and not probe.head.startswith(_IR_VERSION_TAG):
        return False
    from ckptool.formats.onnx.fields import MODEL_WIRE_TYPES, Model
    from ckptool.formats.protobuf.wire import FieldReader

    fields = FieldReader(probe.file).iter_fields(0, probe.file.size, may_be_cut=True)
    try:
        for field in islice(fields, _MAX_LEADING_FIELDS):
            if MODEL_WIRE_TYPES.get(field.number) != field.wire_type:
                return False
            if field.number == Model.GRAPH:
                return True
    except ValueError:
        return False
    except EOFError:
        pass
    return has_suffix and probe.head.startswith(_IR_VERSION_TAG)  # It is cut short before its graph.


def _find_model_of_data(store: Store, path: str) -> str | None:
    """Return the model whose external data the file at `path` is, going by its name."""
    match = _DATA_FILE.fullmatch(path)
    return match[1] if match and store.is_file(path) and store.is_file(match[1]) else None


FORMAT = Format(
    "onnx",
    open_onnx,
    _sniff,
    suffixes=(_SUFFIX,),
    find_entry_file=_find_model_of_data,
    is_last_resort=True,
    likely_names=((), (), (), ("model.onnx",)),
)
