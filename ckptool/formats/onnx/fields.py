"""The numbers of the fields of `onnx.proto` that ckptool reads, with a class for each message."""

from ckptool.formats.protobuf.wire import LENGTH_PREFIXED, VARINT


class Model:
    """Fields of `ModelProto`."""

    IR_VERSION = 1
    PRODUCER_NAME = 2
    PRODUCER_VERSION = 3
    DOMAIN = 4
    MODEL_VERSION = 5
    DOC_STRING = 6
    GRAPH = 7
    OPSET_IMPORT = 8
    METADATA_PROPS = 14
    TRAINING_INFO = 20
    FUNCTIONS = 25
    CONFIGURATION = 26


MODEL_WIRE_TYPES = {
    Model.IR_VERSION: VARINT,
    Model.PRODUCER_NAME: LENGTH_PREFIXED,
    Model.PRODUCER_VERSION: LENGTH_PREFIXED,
    Model.DOMAIN: LENGTH_PREFIXED,
    Model.MODEL_VERSION: VARINT,
    Model.DOC_STRING: LENGTH_PREFIXED,
    Model.GRAPH: LENGTH_PREFIXED,
    Model.OPSET_IMPORT: LENGTH_PREFIXED,
    Model.METADATA_PROPS: LENGTH_PREFIXED,
    Model.TRAINING_INFO: LENGTH_PREFIXED,
    Model.FUNCTIONS: LENGTH_PREFIXED,
    Model.CONFIGURATION: LENGTH_PREFIXED,
}


class Graph:
    """Fields of `GraphProto`."""

    NODE = 1
    NAME = 2
    INITIALIZER = 5
    INPUT = 11
    OUTPUT = 12
    SPARSE_INITIALIZER = 15


class Function:
    """Fields of `FunctionProto`."""

    NAME = 1
    NODE = 7


class TrainingInfo:
    """Fields of `TrainingInfoProto`."""

    INITIALIZATION = 1
    ALGORITHM = 2


class Node:
    """Fields of `NodeProto`."""

    INPUT = 1
    OUTPUT = 2
    OP_TYPE = 4
    ATTRIBUTE = 5
    DOMAIN = 7


class Attribute:
    """Fields of `AttributeProto`."""

    NAME = 1
    FLOAT = 2
    INT = 3
    STRING = 4
    TENSOR = 5
    GRAPH = 6
    FLOATS = 7
    INTS = 8
    STRINGS = 9
    GRAPHS = 11
    REFERENCE = 21
    SPARSE_TENSOR = 22


class Tensor:
    """Fields of `TensorProto`."""

    DIMS = 1
    DATA_TYPE = 2
    SEGMENT = 3
    FLOAT_DATA = 4
    INT32_DATA = 5
    STRING_DATA = 6
    INT64_DATA = 7
    NAME = 8
    RAW_DATA = 9
    DOUBLE_DATA = 10
    UINT64_DATA = 11
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


class SparseTensor:
    """Fields of `SparseTensorProto`."""

    VALUES = 1
    INDICES = 2
    DIMS = 3


class Pair:
    """The fields of `StringStringEntryProto`, and of `OperatorSetIdProto` with its domain and version."""

    KEY = 1
    VALUE = 2


class ValueInfo:
    """Fields of `ValueInfoProto`, and of the messages in it that lead to a tensor's dtype and shape."""

    NAME = 1
    TYPE = 2
    TENSOR_TYPE = 1
    ELEM_TYPE = 1
    SHAPE = 2
    DIM = 1
    DIM_VALUE = 1
    DIM_PARAM = 2
