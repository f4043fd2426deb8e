"""Walks a model's graphs and functions, and collects their tensors and operators.

It notes where the values of each tensor lie, without reading them.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import islice

from msgspec import Struct

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.onnx.fields import (
    Attribute,
    Function,
    Graph,
    Model,
    Node,
    Pair,
    SparseTensor,
    Tensor,
    TrainingInfo,
)
from ckptool.formats.protobuf.pieces import RepeatedField
from ckptool.formats.protobuf.wire import (
    CONTINUATION_BYTES,
    FIXED32,
    FIXED64,
    LENGTH_PREFIXED,
    VARINT,
    Field,
    FieldReader,
)
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tensors.selection import Shape

# In the order of the enum `TensorProto.DataType`.
_DTYPE_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 "
    "complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn "
    "float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_DTYPES = dict(enumerate(_DTYPE_NAMES.split()))

_TYPED_FIELD_OF_DTYPE = {
    "float32": Tensor.FLOAT_DATA,
    "complex64": Tensor.FLOAT_DATA,
    "float64": Tensor.DOUBLE_DATA,
    "complex128": Tensor.DOUBLE_DATA,
    "int64": Tensor.INT64_DATA,
    "uint32": Tensor.UINT64_DATA,
    "uint64": Tensor.UINT64_DATA,
    "string": Tensor.STRING_DATA,
}
"""The field that holds the values of each dtype. Every other dtype has its bits in `int32_data`."""
_WIRE_TYPE_OF_TYPED_FIELD = {
    Tensor.FLOAT_DATA: FIXED32,
    Tensor.DOUBLE_DATA: FIXED64,
    Tensor.INT32_DATA: VARINT,
    Tensor.INT64_DATA: VARINT,
    Tensor.UINT64_DATA: VARINT,
    Tensor.STRING_DATA: LENGTH_PREFIXED,
}
_PLAIN_CONSTANTS = {
    "value_float": ("float32", Attribute.FLOAT, FIXED32),
    "value_floats": ("float32", Attribute.FLOATS, FIXED32),
    "value_int": ("int64", Attribute.INT, VARINT),
    "value_ints": ("int64", Attribute.INTS, VARINT),
    "value_string": ("string", Attribute.STRING, LENGTH_PREFIXED),
    "value_strings": ("string", Attribute.STRINGS, LENGTH_PREFIXED),
}
"""The attributes that a `Constant` node may have in place of a tensor, each with its dtype, field and wire type."""
_EXTERNAL = 1
_COUNTING_BATCH_BYTES = 256 * 1024

_FIRST_VERSION_WITH_OPSETS = 3
_DEFAULT_DOMAINS = ("", "ai.onnx")
_CLASSICAL_DOMAIN = "ai.onnx.ml"
"""The domain of trees and linear models, which keep their parameters in the attributes of their nodes."""
_QUANTIZED_OPERATOR = compile_lazily(r"Quant|Dequant|Integer|NBits|Bnb4|FpQ4|(^|\.)Q[A-Z]")


class StoredTensor(Struct):
    """One tensor as its message describes it. At most one of `raw`, `typed`, `external` and `sparse` is set."""

    message: Field
    name: str = ""
    dtype: str = _DTYPES[0]
    shape: Shape = ()
    raw: Field | None = None
    typed: RepeatedField | None = None
    external: dict[str, str] | None = None
    """The `location`, `offset` and `length` of the values."""
    sparse: tuple[StoredTensor, StoredTensor] | None = None
    """The values that are not zero, and their indices."""
    is_segment: bool = False
    """Whether the message holds only a part of the values."""
    is_constant_node: bool = False


class Scope(Struct):
    """A graph or a function, whose nodes see its own values and those of the graphs around it."""

    prefix: str
    """What the names of its tensors get in front."""
    outer: Scope | None = None
    values: dict[str, StoredTensor | Operation] = {}
    """Its tensors, and the outputs of the nodes that have been read, by the names that nodes know them by."""


class Operation(Struct):
    """A node, with the names of its inputs and outputs."""

    operator: str
    scope: Scope
    inputs: list[str] = []
    outputs: list[str] = []
    integers: dict[str, int] = {}
    """Its attributes that are one integer."""
    floats: dict[str, Field] = {}
    """Where its attributes lie that are one float."""
    has_unknown_attribute: bool = False
    """Whether the caller of its function supplies one."""

    def has_input(self, position: int) -> bool:
        """Return whether an optional input is given."""
        return position < len(self.inputs) and bool(self.inputs[position])

    def find_input(self, position: int) -> StoredTensor | Operation | None:
        """Return the tensor that an input is, or the node that computes it if that has been read."""
        scope = self.scope if self.has_input(position) else None
        while scope and self.inputs[position] not in scope.values:
            scope = scope.outer
        return scope.values[self.inputs[position]] if scope else None


class ModelContents:
    """What one walk of a model has found. The main graph comes first, so its tensors keep their names in a clash."""

    def __init__(self, file: File) -> None:
        self.tensors: list[StoredTensor] = []
        self.operators: Counter[str] = Counter()
        """The number of nodes of each operator. One that is not ONNX's own has its domain in front."""
        self.main_graph: Field | None = None
        self.damage: CkptoolError | None = None
        """The first damage. The walk ends there, since a later tensor could take a hidden one's name."""
        self._file = file
        self._reader = FieldReader(file)
        self._pending_graphs: deque[tuple[Field, Scope]] = deque()
        self._nodes: list[tuple[str, Field, Scope]] = []
        self._name_bytes = 0
        self._walk_model()

    def read_operations(self, operators: Container[str]) -> list[Operation]:
        """Return the nodes of some operators. Few jobs need this second look at them."""
        operations = []
        with self._recording_damage():
            for operator, node, scope in self._nodes:
                if operator in operators:
                    operations.append(_read_operation(self._reader, node, Operation(operator, scope)))
        return operations

    @contextmanager
    def _recording_damage(self) -> Iterator[None]:
        try:
            with translate_parser_errors(self._file.path, "ONNX model"):
                yield
        except CorruptError as error:
            self.damage = self.damage or error

    def _walk_model(self) -> None:
        functions = []
        needs_opset = has_opset = False
        with self._recording_damage():
            for field in self._reader.iter_fields(0, self._file.size, may_be_cut=True):
                self.damage = self._file.missing_bytes_error(field.stop)
                if field.number == Model.GRAPH:
                    self.main_graph = field
                    self._pending_graphs.append((field, Scope("")))
                elif field.number == Model.OPSET_IMPORT:
                    has_opset = True
                elif field.number == Model.IR_VERSION:
                    needs_opset = self._reader.read_integer(field) >= _FIRST_VERSION_WITH_OPSETS
                elif field.number == Model.FUNCTIONS:
                    functions.append(field)
                elif field.number == Model.TRAINING_INFO:
                    for inner in self._reader.iter_message(field):
                        if inner.number in (TrainingInfo.INITIALIZATION, TrainingInfo.ALGORITHM):
                            self._pending_graphs.append((inner, Scope("training_info/")))
        with self._recording_damage():
            self._walk_pending_graphs()
            for function in functions:
                self._walk_function(function)
                self._walk_pending_graphs()
        if needs_opset and not has_opset and self.main_graph and not self.damage:
            cause = "it is cut short or unfinished: it names no operator set, as a model does after its graph"
            self.damage = CorruptError(cause, path=self._file.path)

    def _walk_pending_graphs(self) -> None:
        while self._pending_graphs:
            self._walk_graph(*self._pending_graphs.popleft())

    def _walk_graph(self, graph: Field, scope: Scope) -> None:
        for field in self._reader.iter_message(graph):
            if field.number == Graph.NODE:
                self._walk_node(field, scope)
            elif field.number == Graph.INITIALIZER:
                self._add(_read_tensor(self._reader, field), scope)
            elif field.number == Graph.SPARSE_INITIALIZER:
                self._add(_read_sparse_tensor(self._reader, field), scope)

    def _walk_function(self, function: Field) -> None:
        """Walk the nodes of a function. The names in it are its own, so they get its name in front."""
        scope = Scope(f"{self._read_optional_name(self._reader.find(function, Function.NAME))}/")
        for field in self._reader.iter_message(function):
            if field.number == Function.NODE:
                self._walk_node(field, scope)

    def _walk_node(self, node: Field, scope: Scope) -> None:
        operator = domain = ""
        output = None
        attributes = []
        for field in self._reader.iter_message(node):
            if field.number == Node.OUTPUT:
                output = output or field
            elif field.number == Node.OP_TYPE:
                operator = read_name(self._reader, field)
            elif field.number == Node.DOMAIN:
                domain = read_name(self._reader, field)
            elif field.number == Node.ATTRIBUTE and field.size:
                attributes.append(field)
        if domain not in _DEFAULT_DOMAINS:
            operator = f"{domain}.{operator}"
        self.operators[operator] += 1
        self._nodes.append((operator, node, scope))
        for attribute in attributes:
            if domain == _CLASSICAL_DOMAIN:
                if parameters := _read_parameters(self._reader, attribute):
                    self._add(parameters, Scope(f"{scope.prefix}{self._read_optional_name(output)}/"))
            elif operator != "Constant":
                self._queue_subgraphs(attribute, scope)
            elif tensor := _read_constant(self._reader, attribute):
                tensor.name = self._read_optional_name(output)
                tensor.is_constant_node = True
                self._add(tensor, scope)

    def _queue_subgraphs(self, attribute: Field, scope: Scope) -> None:
        for field in self._reader.iter_message(attribute):
            if field.number in (Attribute.GRAPH, Attribute.GRAPHS) and field.size:
                self._pending_graphs.append((field, Scope(scope.prefix, scope)))
            elif field.number in (Attribute.FLOATS, Attribute.INTS) and field.wire_type != LENGTH_PREFIXED:
                return  # An attribute has one kind of value, and a tree ensemble has millions of these.

    def _read_optional_name(self, field: Field | None) -> str:
        return read_name(self._reader, field) if field else ""

    def _add(self, tensor: StoredTensor, scope: Scope) -> None:
        scope.values[tensor.name] = tensor
        tensor.name = scope.prefix + tensor.name
        self.tensors.append(tensor)
        self._name_bytes += len(tensor.name)
        limits.require_within(len(self.tensors), limits.MAX_TENSORS, "tensors or more", self._file.path)
        limits.require_within(self._name_bytes, limits.MAX_NAME_BYTES, "bytes of names or more", self._file.path)


def dtype_name(number: int) -> str:
    """Return ckptool's name for a number of the enum `TensorProto.DataType`."""
    return _DTYPES.get(number, f"onnx_dtype_{number}")


def is_quantized_operator(operator: str) -> bool:
    """Return whether an operator, of any domain, is named as one that takes or gives codes."""
    return bool(_QUANTIZED_OPERATOR.search(operator))


def has_varints(dtype: str) -> bool:
    """Return whether the typed field of `dtype` holds varints."""
    return _WIRE_TYPE_OF_TYPED_FIELD[_TYPED_FIELD_OF_DTYPE.get(dtype, Tensor.INT32_DATA)] == VARINT


def read_name(reader: FieldReader, field: Field) -> str:
    """Return a string field that names something."""
    return reader.read_text(field, limits.MAX_KEY_BYTES)


def _read_operation(reader: FieldReader, node: Field, operation: Operation) -> Operation:
    """Fill in `operation` from a `NodeProto`, and make its outputs known in its scope."""
    for field in reader.iter_message(node):
        if field.number == Node.INPUT:
            operation.inputs.append(read_name(reader, field))
        elif field.number == Node.OUTPUT:
            operation.outputs.append(read_name(reader, field))
            operation.scope.values[operation.outputs[-1]] = operation
        elif field.number == Node.ATTRIBUTE:
            parts = {part.number: part for part in reader.iter_message(field)}
            name = read_name(reader, parts[Attribute.NAME]) if Attribute.NAME in parts else ""
            if Attribute.INT in parts:
                operation.integers[name] = reader.read_integer(parts[Attribute.INT])
            elif Attribute.FLOAT in parts:
                operation.floats[name] = parts[Attribute.FLOAT]
            elif Attribute.REFERENCE in parts:
                operation.has_unknown_attribute = True
            else:  # Some writers leave out a zero.
                operation.integers[name] = 0
    return operation


def _read_tensor(reader: FieldReader, message: Field) -> StoredTensor:
    """Parse a `TensorProto`."""
    tensor = StoredTensor(message)
    typed: dict[int, RepeatedField] = {}
    external = {}
    is_external = False
    for field in reader.iter_message(message):
        if field.number == Tensor.DIMS:
            tensor.shape = _extend_shape(reader, tensor.shape, field)
        elif field.number == Tensor.DATA_TYPE:
            tensor.dtype = dtype_name(reader.read_integer(field))
        elif field.number == Tensor.NAME:
            tensor.name = read_name(reader, field)
        elif field.number == Tensor.RAW_DATA and field.wire_type == LENGTH_PREFIXED:
            tensor.raw = field
        elif field.number in _WIRE_TYPE_OF_TYPED_FIELD:
            wire_type = _WIRE_TYPE_OF_TYPED_FIELD[field.number]
            typed[field.number] = _add_occurrence(reader, typed.get(field.number), field, wire_type)
        elif field.number == Tensor.EXTERNAL_DATA:
            key, value = (reader.find(field, number) for number in (Pair.KEY, Pair.VALUE))
            if key and value:
                external[read_name(reader, key)] = read_name(reader, value)
        elif field.number == Tensor.DATA_LOCATION:
            is_external = reader.read_integer(field) == _EXTERNAL
        elif field.number == Tensor.SEGMENT:
            tensor.is_segment = True
    if is_external:
        tensor.external = external
        tensor.raw = None
    elif typed and not (tensor.raw and tensor.raw.size):
        tensor.typed = typed.get(_TYPED_FIELD_OF_DTYPE.get(tensor.dtype, Tensor.INT32_DATA))
        tensor.raw = None
    return tensor


def _read_sparse_tensor(reader: FieldReader, message: Field) -> StoredTensor:
    """Parse a `SparseTensorProto`, which has the name and dtype of its values."""
    values = None
    indices = StoredTensor(message, dtype="int64", shape=(0,))
    shape: Shape = ()
    for field in reader.iter_message(message):
        if field.number == SparseTensor.VALUES:
            values = _read_tensor(reader, field)
        elif field.number == SparseTensor.INDICES:
            indices = _read_tensor(reader, field)
        elif field.number == SparseTensor.DIMS:
            shape = _extend_shape(reader, shape, field)
    if values is None:
        raise ValueError(f"a sparse tensor with no values at byte {message.start}")
    return StoredTensor(message, values.name, values.dtype, shape, sparse=(values, indices))


def _read_constant(reader: FieldReader, attribute: Field) -> StoredTensor | None:
    """Parse the attribute of a `Constant` node. There is no tensor if the caller of its function supplies the value."""
    name = ""
    for field in reader.iter_message(attribute):
        if field.number == Attribute.TENSOR:
            return _read_tensor(reader, field)
        if field.number == Attribute.SPARSE_TENSOR:
            return _read_sparse_tensor(reader, field)
        if field.number == Attribute.REFERENCE and field.size:
            return None
        if field.number == Attribute.NAME:
            name = read_name(reader, field)
    return _read_plain_constant(reader, attribute, name) if name in _PLAIN_CONSTANTS else None


def _read_parameters(reader: FieldReader, attribute: Field) -> StoredTensor | None:
    """Parse an attribute of a classical model's node, if it is a tensor or a list of floats. It keeps its own name."""
    name = reader.find(attribute, Attribute.NAME)
    kinds = (Attribute.TENSOR, Attribute.FLOATS, Attribute.INTS, Attribute.STRINGS)
    first = next((field for field in reader.iter_message(attribute) if field.number in kinds), None)
    if name is None or first is None or first.number in (Attribute.INTS, Attribute.STRINGS):
        return None
    if first.number == Attribute.TENSOR:
        tensor = _read_tensor(reader, first)
    else:
        values = _add_occurrence(reader, None, first, FIXED32)
        if first.wire_type == FIXED32:
            values.add_neighbours(attribute.stop)  # A tree ensemble has millions.
        for field in reader.iter_fields(values.last.stop, attribute.stop):
            if field.number == Attribute.FLOATS:
                _add_occurrence(reader, values, field, FIXED32)
        tensor = StoredTensor(attribute, dtype="float32", shape=(_count_items(values, FIXED32),), typed=values)
    tensor.name = read_name(reader, name)
    return tensor


def _read_plain_constant(reader: FieldReader, attribute: Field, name: str) -> StoredTensor:
    """Return a number or string as a scalar, and a list of them as a vector."""
    dtype, number, wire_type = _PLAIN_CONSTANTS[name]
    values = None
    for field in reader.iter_message(attribute):
        if field.number == number:
            values = _add_occurrence(reader, values, field, wire_type)
    is_list = number in (Attribute.FLOATS, Attribute.INTS, Attribute.STRINGS)
    shape = (_count_items(values, wire_type) if values else 0,) if is_list else ()
    return StoredTensor(attribute, dtype=dtype, shape=shape, typed=values)


def _count_items(values: RepeatedField, wire_type: int) -> int:
    if wire_type == LENGTH_PREFIXED:
        return values.count
    if wire_type == FIXED32:
        return values.size // 4
    count = 0
    for offset in range(0, values.size, _COUNTING_BATCH_BYTES):
        batch = values.read(offset, min(_COUNTING_BATCH_BYTES, values.size - offset))
        count += len(batch.translate(None, delete=CONTINUATION_BYTES))
    return count


def _add_occurrence(reader: FieldReader, values: RepeatedField | None, field: Field, wire_type: int) -> RepeatedField:
    """Return `values` with one more occurrence, which is packed or else has the `wire_type` of one value."""
    if field.wire_type not in (wire_type, LENGTH_PREFIXED):
        raise ValueError(f"values of the wrong wire type at byte {field.start}")
    if values is None:
        return RepeatedField(reader.source, field)
    values.add(field)
    return values


def _extend_shape(reader: FieldReader, shape: Shape, field: Field) -> Shape:
    """Return `shape` with the sizes in `field`. It stops at one axis too many, which `count_values` refuses."""
    return (*shape, *islice(reader.iter_integers(field), limits.MAX_RANK + 1 - len(shape)))
