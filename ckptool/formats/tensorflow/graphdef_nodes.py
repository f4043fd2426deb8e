"""Walks the nodes of a `GraphDef`, and tells one from the other protobuf messages that begin with a list of nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from ckptool import limits
from ckptool.errors import CorruptError
from ckptool.formats.protobuf.wire import LENGTH_PREFIXED, Field, FieldReader
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File

# The numbers of fields, from TensorFlow's graph.proto, function.proto and node_def.proto.
_GRAPH_NODE = 1
_GRAPH_LIBRARY = 2
_LIBRARY_FUNCTION = 1
_FUNCTION_SIGNATURE = 1
_FUNCTION_NODE = 3
_NAME = 1
_NODE_OPERATOR = 2
_NODE_INPUT = 3
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_VALUE = 2

_OPERATOR = compile_lazily(r"\w[\w>]*")
_MAX_SNIFFED_FIELDS = 64


class Node(Struct):
    message: Field
    prefix: str
    """`FUNCTION/`, if it is in one."""
    name: str = ""
    operator: str = ""
    attributes: dict[str, Field] = {}
    """The `AttrValue` messages. Only constants, placeholders and `Dequantize` have theirs read."""

    def read_inputs(self, reader: FieldReader) -> list[str]:
        """Return the names of the nodes that it takes its inputs from, or waits for."""
        fields = (field for field in reader.iter_message(self.message) if field.number == _NODE_INPUT)
        return [self.prefix + _read_name(reader, field).removeprefix("^").partition(":")[0] for field in fields]


def starts_with_nodes(file: File) -> bool:
    """Return whether `file` begins with nodes that have a name and an operator, up to one with an attribute.

    Those of ONNX and MediaPipe begin with two strings too, but have no attribute that is a key and a message.
    """
    reader = FieldReader(file)
    try:
        for node in islice(reader.iter_fields(0, file.size, may_be_cut=True), _MAX_SNIFFED_FIELDS):
            if (node.number, node.wire_type) != (_GRAPH_NODE, LENGTH_PREFIXED):
                return False
            fields = islice(reader.iter_fields(node.start, min(node.stop, file.size), may_be_cut=True), 1, None)
            operator = next(fields, None)
            if operator is None or operator.number != _NODE_OPERATOR or operator.stop > file.size:
                return False
            if not _OPERATOR.fullmatch(_read_name(reader, operator)):
                return False
            for field in islice(fields, _MAX_SNIFFED_FIELDS):
                if field.number == _NODE_ATTRIBUTE:
                    parts = [(part.number, part.wire_type) for part in islice(reader.iter_message(field), 3)]
                    return parts == [(_NAME, LENGTH_PREFIXED), (_ATTRIBUTE_VALUE, LENGTH_PREFIXED)]
    except (ValueError, EOFError):
        pass
    return False


def iter_nodes(reader: FieldReader) -> Iterator[Node]:
    """Yield the nodes of a graph, and those of its functions under `FUNCTION/NODE`. It raises where damage begins."""
    file = reader.source
    for field in reader.iter_fields(0, file.size, may_be_cut=True):
        file.require_range(field.start, field.size)
        if field.number == _GRAPH_NODE:
            yield _read_node(reader, field, "")
        elif field.number == _GRAPH_LIBRARY:
            for function in reader.iter_message(field):
                if function.number == _LIBRARY_FUNCTION:
                    signature = reader.find(function, _FUNCTION_SIGNATURE)
                    prefix = f"{_read_name(reader, signature and reader.find(signature, _NAME))}/"
                    nodes = (node for node in reader.iter_message(function) if node.number == _FUNCTION_NODE)
                    yield from (_read_node(reader, node, prefix) for node in nodes)


def require_whole(reader: FieldReader, nodes: Sequence[Node]) -> None:
    """Raise if a graph that ends with a node was cut there.

    TensorFlow writes the library and the versions last, but some tools that rewrite graphs leave both out.
    """
    file = reader.source
    if not nodes or nodes[-1].prefix or nodes[-1].message.stop != file.size:
        return
    used = {name for node in nodes if not node.prefix for name in node.read_inputs(reader)}
    if absent := used - {node.name for node in nodes}:
        raise CorruptError(f'the graph is cut short: it lacks the node "{min(absent)}"', path=file.path)
    has_input = any(node.operator == "Placeholder" for node in nodes)
    if has_input and nodes[-1].operator == "Const" and nodes[-1].name not in used:
        raise CorruptError(
            f'the graph is cut short: it ends with "{nodes[-1].name}", which nothing uses', path=file.path
        )


def _read_node(reader: FieldReader, message: Field, prefix: str) -> Node:
    node = Node(message, prefix)
    attributes = []
    for field in reader.iter_message(message):
        if field.number == _NAME:
            node.name = prefix + _read_name(reader, field)
        elif field.number == _NODE_OPERATOR:
            node.operator = _read_name(reader, field)
        elif field.number == _NODE_ATTRIBUTE:
            attributes.append(field)
    if not (node.name and node.operator):
        raise ValueError(f"a node without a name or an operator at byte {message.start}")
    if node.operator in ("Const", "HostConst", "Placeholder", "Dequantize"):
        for attribute in attributes:
            if value := reader.find(attribute, _ATTRIBUTE_VALUE):
                node.attributes[_read_name(reader, reader.find(attribute, _NAME))] = value
    return node


def _read_name(reader: FieldReader, field: Field | None) -> str:
    return reader.read_text(field, limits.MAX_KEY_BYTES) if field else ""
