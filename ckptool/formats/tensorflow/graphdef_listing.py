"""Builds the table of a frozen graph: its constants with their roles, and its inputs and operators."""

from __future__ import annotations

import re
from collections import Counter
from math import prod

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.protobuf.wire import FieldReader
from ckptool.formats.tensorflow import messages
from ckptool.formats.tensorflow.graphdef_nodes import Node, iter_nodes, require_whole
from ckptool.formats.tensorflow.graphdef_quantized import find_scaled_codes
from ckptool.formats.tensorflow.graphdef_values import make_entry, read_shape
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.table import Entry, Table
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import SavedRole, number_duplicate_names

# The numbers of the fields of AttrValue.
_TYPE = 6
_SHAPE = 7
_TENSOR = 8

_VARIABLE_OPERATORS = ("Variable", "VariableV2", "VarHandleOp")
_FROZEN_VARIABLE = compile_lazily(r"ReadVariableOp(_\d+)?(/resource)?$")
"""TensorFlow 2 names a variable that it freezes after the node that read it."""
_NOT_LEARNED = compile_lazily(
    r"""/Initializer/ | _quantized_(min|max)$ | (^|/)(zeros|ones)(_like)?(_\d+)?$
    | /FusedBatchNorm(V\d)?/ReadVariableOp(_1)?(/resource)?$
    | (?i:batch_?norm|(?<![a-z])bn(?![a-z]))[^/]*/(batchnorm|Cast|Cast_1)/ReadVariableOp(_1)?(/resource)?$
    """,
    re.VERBOSE,
)
"""The first values of variables, the ranges of codes, `tf.zeros`, and the moving statistics of Keras's batch norms."""


def read_table(file: File) -> Table:
    """List the constants of the graph in `file`. Damage hides only what comes after it."""
    reader = FieldReader(file)
    nodes = []
    constants = []
    inputs = {}
    operators: Counter[str] = Counter()
    name_bytes = 0
    damage = None
    try:
        with translate_parser_errors(file.path, "graph"):
            for node in iter_nodes(reader):
                nodes.append(node)
                operators[node.operator] += 1
                name_bytes += len(node.name)
                limits.require_within(name_bytes, limits.MAX_NAME_BYTES, "bytes of names or more", file.path)
                if node.operator == "Placeholder":
                    inputs[node.name] = _describe_type(reader, node)
                elif node.operator in ("Const", "HostConst"):
                    constants.append((node.name, _read_constant(reader, node)))
                    limits.require_within(len(constants), limits.MAX_TENSORS, "tensors or more", file.path)
            require_whole(reader, nodes)
    except CorruptError as error:
        if not constants:
            raise
        damage = error
    entries, notes = number_duplicate_names(constants)
    if variables := sum(operators[operator] for operator in _VARIABLE_OPERATORS):
        cause = f"the values of its {variables} variables are not in it"
        if not damage and all(entry.role == "buffer" for entry in entries.values()):
            hint = "Name the checkpoint that was saved with it."
            raise UnsupportedError(f"this TensorFlow graph is not frozen: {cause}", path=file.path, hint=hint)
        notes.append(f"the graph is not wholly frozen: {cause}")
    scaled_codes = {}
    if any(entry.dtype.startswith("q") for entry in entries.values()):
        with translate_parser_errors(file.path, "graph"):
            scaled_codes = find_scaled_codes(reader, nodes, entries)
    return Table(
        format="graphdef",
        entries=entries,
        files=[file],
        scaled_codes=scaled_codes,
        read_metadata=lambda: {"inputs": inputs, "operators": dict(operators.most_common())},
        problems=[damage] if damage else [],
        complete=damage is None,
        notes=notes,
    )


def _read_constant(reader: FieldReader, node: Node) -> Entry:
    value = node.attributes.get("value")
    tensor = value and reader.find(value, _TENSOR)
    if tensor is None:
        raise ValueError(f'the constant "{node.name}" has no value')
    entry = make_entry(reader, tensor)
    entry.role = _find_role(node.name, entry)
    return entry


def _find_role(name: str, entry: Entry) -> SavedRole:
    """Return `buffer` for shapes, indices and plain numbers, or else `model` to let the name decide."""
    is_float = entry.dtype in DTYPES and DTYPES[entry.dtype].kind in ("float", "complex")
    is_codes = entry.dtype.startswith("q") or entry.dtype == "int8"
    is_number = prod(entry.shape) == 1 and len(entry.shape) != 1 and not _FROZEN_VARIABLE.search(name)
    return "model" if (is_float or is_codes) and not is_number and not _NOT_LEARNED.search(name) else "buffer"


def _describe_type(reader: FieldReader, placeholder: Node) -> str:
    """Return the type of an input, such as `float32 [?, 224, 224, 3]`."""
    attributes = placeholder.attributes
    number = reader.find(attributes["dtype"], _TYPE) if "dtype" in attributes else None
    dtype = messages.dtype_name(reader.read_integer(number) if number else 0)
    message = reader.find(attributes["shape"], _SHAPE) if "shape" in attributes else None
    shape = read_shape(reader, message) if message else ()
    return f"{dtype} [{', '.join('?' if size < 0 else str(size) for size in shape)}]" if shape else dtype
