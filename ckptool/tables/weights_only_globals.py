"""This module lists the globals that `torch.load` accepts by default, in torch 2.13 after a plain `import torch`."""

_FUNCTIONS_AND_CLASSES = """
    _codecs.encode builtins.bytearray builtins.complex builtins.set collections.Counter collections.OrderedDict
    torch.Size torch.Tensor torch.device torch.nn.parameter.Parameter torch.serialization._get_layout
    torch.storage.TypedStorage torch.storage.UntypedStorage torch._tensor._rebuild_from_type_v2
    torch.distributed._mesh_layout._FlatLayout torch.distributed._mesh_layout._MeshLayout
    torch.nested._internal.nested_tensor.NestedTensor torch.nested._internal.nested_tensor._rebuild_njt
"""
_REBUILT_KINDS = """
    device_tensor_from_cpu_tensor device_tensor_from_numpy meta_tensor_no_storage nested_tensor parameter
    parameter_with_state qtensor sparse_tensor tensor tensor_v2 tensor_v3 wrapper_subclass
"""
_DTYPES_AND_SCHEMES = """
    bool bfloat16 float16 float32 float64 complex32 complex64 complex128 bits8 bits16 bits1x8 bits2x4 bits4x2
    float4_e2m1fn_x2 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int1 int2 int3 int4 int5 int6 int7 int8 int16 int32 int64 qint8 qint32 quint8 quint2x4 quint4x2
    uint1 uint2 uint3 uint4 uint5 uint6 uint7 uint8 uint16 uint32 uint64
    per_channel_affine per_channel_affine_float_qparams per_channel_symmetric per_tensor_affine per_tensor_symmetric
"""
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_STORAGE_TYPES = f"{_TENSOR_TYPES} ComplexDouble ComplexFloat"
_QUANTIZED_TYPES = "QInt8 QInt32 QUInt8 QUInt2x4 QUInt4x2"


def _expand(template: str, words: str) -> set[str]:
    """Return the names that come of putting each of `words` into `template`."""
    return {template.format(word) for word in words.split()}


WEIGHTS_ONLY_GLOBALS = frozenset().union(
    _FUNCTIONS_AND_CLASSES.split(),
    _expand("torch._utils._rebuild_{}", _REBUILT_KINDS),
    _expand("torch.{}", _DTYPES_AND_SCHEMES),
    _expand("torch.{}Storage", f"{_STORAGE_TYPES} {_QUANTIZED_TYPES}"),
    _expand("torch.cuda.{}Storage", _STORAGE_TYPES),
    _expand("torch.{}Tensor", _TENSOR_TYPES),
    _expand("torch.cuda.{}Tensor", _TENSOR_TYPES),
    _expand("torch.sparse.{}Tensor", _TENSOR_TYPES.replace("Bool", "")),
    _expand("torch.cuda.sparse.{}Tensor", _TENSOR_TYPES.replace("Bool", "")),
)
"""A program may allow more: importing `torch.distributed.tensor`, for one, adds the classes of a DTensor."""
