"""This module walks a model's graphs and functions, and collects their tensors and operators."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.onnx.fields import Attribute, Function, Graph, Model, Node, TrainingInfo
from ckptool.formats.onnx.tensors import (
    StoredTensor,
    read_constant,
    read_name,
    read_parameters,
    read_sparse_tensor,
    read_tensor,
)
from ckptool.formats.protobuf.wire import LENGTH_PREFIXED, Field, FieldReader
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors

_FIRST_VERSION_WITH_OPSETS = 3
_DEFAULT_DOMAINS = ("", "ai.onnx")
_CLASSICAL_DOMAIN = "ai.onnx.ml"
"""Its trees and linear models keep their parameters in the attributes of their nodes."""


class ModelContents:
    """What one walk of a model has found. The main graph comes first, so its tensors keep their names in a clash."""

    def __init__(self, file: File) -> None:
        self.tensors: list[StoredTensor] = []
        self.operators: Counter[str] = Counter()
        """This counts the nodes of each operator. One that is not ONNX's own has its domain in front."""
        self.main_graph: Field | None = None
        self.damage: CkptoolError | None = None
        """This is the first damage. The walk ends there, since a later tensor could take a hidden one's name."""
        self._file = file
        self._reader = FieldReader(file)
        self._pending_graphs: deque[tuple[Field, str]] = deque()
        """Each is a graph, with the prefix for the names in it."""
        self._name_bytes = 0
        self._walk_model()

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
                    self._pending_graphs.append((field, ""))
                elif field.number == Model.OPSET_IMPORT:
                    has_opset = True
                elif field.number == Model.IR_VERSION:
                    needs_opset = self._reader.read_integer(field) >= _FIRST_VERSION_WITH_OPSETS
                elif field.number == Model.FUNCTIONS:
                    functions.append(field)
                elif field.number == Model.TRAINING_INFO:
                    for inner in self._reader.iter_message(field):
                        if inner.number in (TrainingInfo.INITIALIZATION, TrainingInfo.ALGORITHM):
                            self._pending_graphs.append((inner, "training_info/"))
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

    def _walk_graph(self, graph: Field, prefix: str) -> None:
        for field in self._reader.iter_message(graph):
            if field.number == Graph.NODE:
                self._walk_node(field, prefix)
            elif field.number == Graph.INITIALIZER:
                self._add(read_tensor(self._reader, field), prefix)
            elif field.number == Graph.SPARSE_INITIALIZER:
                self._add(read_sparse_tensor(self._reader, field), prefix)

    def _walk_function(self, function: Field) -> None:
        """A function's names are its own, so they get its name in front."""
        prefix = f"{self._read_optional_name(self._reader.find(function, Function.NAME))}/"
        for field in self._reader.iter_message(function):
            if field.number == Function.NODE:
                self._walk_node(field, prefix)

    def _walk_node(self, node: Field, prefix: str) -> None:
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
        for attribute in attributes:
            if domain == _CLASSICAL_DOMAIN:
                if parameters := read_parameters(self._reader, attribute):
                    self._add(parameters, f"{prefix}{self._read_optional_name(output)}/")
            elif operator != "Constant":
                self._queue_subgraphs(attribute, prefix)
            elif tensor := read_constant(self._reader, attribute):
                tensor.name = self._read_optional_name(output)
                tensor.is_constant_node = True
                self._add(tensor, prefix)

    def _queue_subgraphs(self, attribute: Field, prefix: str) -> None:
        for field in self._reader.iter_message(attribute):
            if field.number in (Attribute.GRAPH, Attribute.GRAPHS) and field.size:
                self._pending_graphs.append((field, prefix))
            elif field.number in (Attribute.FLOATS, Attribute.INTS) and field.wire_type != LENGTH_PREFIXED:
                return  # An attribute has one kind of value, and a tree ensemble has millions of these.

    def _read_optional_name(self, field: Field | None) -> str:
        return read_name(self._reader, field) if field else ""

    def _add(self, tensor: StoredTensor, prefix: str) -> None:
        tensor.name = prefix + tensor.name
        self.tensors.append(tensor)
        self._name_bytes += len(tensor.name)
        limits.require_within(len(self.tensors), limits.MAX_TENSORS, "tensors or more", self._file.path)
        limits.require_within(self._name_bytes, limits.MAX_NAME_BYTES, "bytes of names or more", self._file.path)
