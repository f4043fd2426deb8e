"""Builds the table of an ONNX model, with the roles of its tensors and what the model says about itself."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from math import prod
from typing import Any

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CorruptError
from ckptool.formats.onnx.entries import EntryMaker, ExternalData
from ckptool.formats.onnx.fields import Graph, Model, Pair, ValueInfo
from ckptool.formats.onnx.graph import ModelContents, StoredTensor, dtype_name, is_quantized_operator, read_name
from ckptool.formats.protobuf.wire import Field, FieldReader
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.tables.table import ScaledCodes, Table
from ckptool.tensors.names import SavedRole, number_duplicate_names

_TEXT_KEYS = {
    Model.PRODUCER_NAME: "producer_name",
    Model.PRODUCER_VERSION: "producer_version",
    Model.DOMAIN: "domain",
    Model.DOC_STRING: "doc_string",
}
_NUMBER_KEYS = {Model.IR_VERSION: "ir_version", Model.MODEL_VERSION: "model_version"}

_GENERATED_NAME = compile_lazily(r"(^|[/_])const(ant)?s?([/_.]|\d*$)|^(val_|scalar_tensor)|^\d+$", re.IGNORECASE)
"""Exporters make up such names for the numbers that are written in a model's code."""
_MAX_INDEX_VALUES = 8
"""A list of sizes or axes has a number for each axis of some tensor, or two."""


def read_table(file: File) -> Table:
    """List the tensors of the model in `file`. Damage hides only what comes after it."""
    contents = ModelContents(file)
    if contents.damage and not contents.tensors:
        raise contents.damage
    if contents.main_graph is None:
        raise CorruptError("it has no graph: it is cut short, or no ONNX model", path=file.path)

    external_data = ExternalData(file, _iter_locations(contents.tensors))
    maker = EntryMaker(file, external_data)
    tensors, notes = number_duplicate_names((tensor.name, tensor) for tensor in contents.tensors)
    entries = {name: maker.make_entry(tensor) for name, tensor in tensors.items()}
    problems, unusable_files = external_data.diagnose_files()
    for name, entry in entries.items():
        if entry.pieces:
            entry.error = unusable_files.get(entry.pieces[0].file)
        entry.role = _find_role(tensors[name])
    table = Table(
        format="onnx",
        entries=entries,
        files=[file, *external_data.files.values()],
        read_metadata=partial(_read_metadata, file, contents.operators, entries),
        read_output_axes=partial(_read_output_axes, file),
        read_modules=partial(_read_modules, file),
        notes=notes,
    )
    if any(map(is_quantized_operator, contents.operators)):
        from ckptool.formats.onnx.quantized import find_quantized_weights

        table.scaled_codes, table.activation_scales = find_quantized_weights(file, contents, tensors, entries, maker)
        _set_quantized_roles(table, tensors)
    table.problems = [contents.damage, *problems] if contents.damage else problems
    table.complete = contents.damage is None
    return table


def _set_quantized_roles(table: Table, tensors: dict[str, StoredTensor]) -> None:
    """Make buffers of all scales and zero points, and give codes the role that their values would have."""
    for name in table.activation_scales:
        table.entries[name].role = "buffer"
    for name, weight in table.scaled_codes.items():
        if isinstance(weight, ScaledCodes):
            codes = weight.stored_names[0]
            role = _find_role(replace(tensors[codes], name=name, dtype="float32"))
            weight.codes.role = table.entries[codes].role = role


def _iter_locations(tensors: Iterable[StoredTensor]) -> Iterator[str]:
    """Yield the location of each tensor's external data."""
    for tensor in tensors:
        for part in tensor.sparse or (tensor,):
            if part.external:
                yield part.external.get("location", "")


def _find_role(tensor: StoredTensor) -> SavedRole:
    """Return `buffer`, or `model` to let the name decide.

    ONNX stores weights as it does the shapes, indices and plain numbers that its graph computes with. Some exporters
    make every weight a `Constant` node, and optimizers turn every such node into an initializer, so the kind of message
    alone does not decide.
    """
    if tensor.dtype in ("int64", "bool", "string"):
        return "buffer"
    count = prod(tensor.shape)
    if tensor.dtype == "int32" and count <= _MAX_INDEX_VALUES:
        return "buffer"
    if count <= 1 and ((tensor.is_constant_node and not tensor.shape) or _GENERATED_NAME.search(tensor.name)):
        return "buffer"
    return "model"


def _read_output_axes(file: File) -> dict[str, int]:
    """Return the axis of the outputs in each matrix that the graph multiplies by, unless it does so in both ways."""
    axes: dict[str, set[int]] = defaultdict(set)
    for operation in ModelContents(file).read_operations(("Gemm", "MatMul", "MatMulInteger")):
        weight = operation.find_input(1)
        if isinstance(weight, StoredTensor) and len(weight.shape) == 2:
            axes[weight.name.removesuffix("_quantized")].add(0 if operation.integers.get("transB") else 1)
    return {name: found.pop() for name, found in axes.items() if len(found) == 1}


def _read_modules(file: File) -> dict[str, str]:
    """Return the module of each weight that only one uses, as PyTorch's exporter names it: `/a/a.0/b/Conv_output_0`."""
    modules: dict[str, set[str]] = defaultdict(set)
    for operation in ModelContents(file).read_operations(("Conv", "MatMul")):
        weight = operation.find_input(1)
        if isinstance(weight, StoredTensor) and operation.outputs:
            path = operation.outputs[0].split("/")[1:]
            modules[weight.name].add(".".join(own for own, inner in pairwise(path) if not inner.startswith(f"{own}.")))
    return {name: found.pop() for name, found in modules.items() if len(found) == 1}


def _read_metadata(file: File, operators: Counter[str], tensor_names: Container[str]) -> dict[str, Any]:
    """Return a model's producer, inputs, outputs and operators, as far as damage allows. No tensor depends on them."""
    reader = FieldReader(file)
    metadata: dict[str, Any] = {}
    properties: dict[str, str] = {}
    with suppress(ValueError, EOFError):
        for field in reader.iter_fields(0, file.size):
            if field.number in _TEXT_KEYS and field.size:
                metadata[_TEXT_KEYS[field.number]] = _read_text(reader, field)
            elif field.number in _NUMBER_KEYS:
                metadata[_NUMBER_KEYS[field.number]] = reader.read_integer(field)
            elif field.number == Model.GRAPH:
                metadata |= _describe_graph(reader, field, tensor_names)
            elif field.number == Model.OPSET_IMPORT:
                domain = _read_text(reader, reader.find(field, Pair.KEY)) or "ai.onnx"
                version = reader.find(field, Pair.VALUE)
                metadata.setdefault("opset_import", {})[domain] = reader.read_integer(version) if version else None
            elif field.number == Model.METADATA_PROPS:
                key = _read_text(reader, reader.find(field, Pair.KEY))
                properties[key] = _read_text(reader, reader.find(field, Pair.VALUE))
    if operators:
        metadata["operators"] = dict(operators.most_common())
    for key, value in properties.items():
        metadata[f"metadata_props.{key}" if key in metadata else key] = value
    return metadata


def _read_text(reader: FieldReader, field: Field | None) -> str:
    if field is None:
        return ""
    if field.size > limits.MAX_TEXT_BYTES:
        return f"<{field.size} bytes>"
    return reader.read_text(field, limits.MAX_TEXT_BYTES)


def _describe_graph(reader: FieldReader, graph: Field, tensor_names: Container[str]) -> dict[str, Any]:
    """Return the graph's name, inputs and outputs. Older models list each initializer as an input too."""
    name = ""
    inputs = {}
    outputs = {}
    for field in reader.iter_message(graph):
        if field.number == Graph.NAME:
            name = _read_text(reader, field)
        elif field.number in (Graph.INPUT, Graph.OUTPUT):
            value_name = _read_text(reader, reader.find(field, ValueInfo.NAME))
            if field.number == Graph.OUTPUT:
                outputs[value_name] = _describe_type(reader, field)
            elif value_name not in tensor_names:
                inputs[value_name] = _describe_type(reader, field)
    return {"graph": name, "inputs": inputs, "outputs": outputs}


def _describe_type(reader: FieldReader, value_info: Field) -> str:
    """Return the type of an input or output, such as `int64 [batch, 512]`."""
    value_type = reader.find(value_info, ValueInfo.TYPE)
    if value_type is None:
        return "unknown"
    tensor_type = reader.find(value_type, ValueInfo.TENSOR_TYPE)
    if tensor_type is None:
        return "no dense tensor"
    element_type = reader.find(tensor_type, ValueInfo.ELEM_TYPE)
    dtype = dtype_name(reader.read_integer(element_type) if element_type else 0)
    shape = reader.find(tensor_type, ValueInfo.SHAPE)
    if shape is None:
        return dtype
    dims = (field for field in reader.iter_message(shape) if field.number == ValueInfo.DIM)
    return f"{dtype} [{', '.join(_describe_dim(reader, dim) for dim in islice(dims, limits.MAX_RANK))}]"


def _describe_dim(reader: FieldReader, dim: Field) -> str:
    if size := reader.find(dim, ValueInfo.DIM_VALUE):
        return str(reader.read_integer(size))
    name = reader.find(dim, ValueInfo.DIM_PARAM)
    return read_name(reader, name) if name else "?"
