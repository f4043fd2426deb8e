"""The numbers of the fields that ckptool reads, from TFLite's `schema.fbs`. A union takes two: its type and itself."""


class Model:
    VERSION = 0
    OPERATOR_CODES = 1
    SUBGRAPHS = 2
    DESCRIPTION = 3
    BUFFERS = 4
    METADATA = 6
    SIGNATURE_DEFS = 7


class OperatorCode:
    CUSTOM_CODE = 1


class SubGraph:
    TENSORS = 0
    INPUTS = 1
    OUTPUTS = 2


class Tensor:
    SHAPE = 0
    TYPE = 1
    BUFFER = 2
    NAME = 3
    QUANTIZATION = 4
    SPARSITY = 6
    SHAPE_SIGNATURE = 7
    EXTERNAL_BUFFER = 10


class Buffer:
    DATA = 0
    OFFSET = 1
    SIZE = 2


class Quantization:
    SCALE = 2
    ZERO_POINT = 3
    DETAILS_TYPE = 4
    DETAILS = 5
    QUANTIZED_DIMENSION = 6


class BlockwiseQuantization:
    SCALES = 0
    ZERO_POINTS = 1
    BLOCK_SIZE = 2
    BLOCK_SHAPE = 3


class Sparsity:
    TRAVERSAL_ORDER = 0
    BLOCK_MAP = 1
    DIM_METADATA = 2


class DimensionMetadata:
    FORMAT = 0
    DENSE_SIZE = 1
    SEGMENTS_TYPE = 2
    INDICES_TYPE = 4


class IndexVector:
    VALUES = 0


class Metadata:
    NAME = 0
    BUFFER = 1


class SignatureDef:
    KEY = 2
