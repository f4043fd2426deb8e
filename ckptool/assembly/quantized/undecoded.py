"""Knows the state dicts of quanto and HQQ by their names, so that their codes are not taken for weights."""

from __future__ import annotations

from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.errors import UnsupportedError
from ckptool.tensors.dtypes import CODE_DTYPES


def _make_scheme(name: str, *, codes: str, parts: str) -> Scheme:
    def refuse(layer: Layer) -> Weight:
        raise UnsupportedError(f'the quantization method "{name}" is not supported')

    dtypes = CODE_DTYPES | FLOATS
    return Scheme(
        name=name, methods=(), self_describing_dtypes=dtypes, codes=codes.split(), parts=parts.split(), decode=refuse
    )


QUANTO = _make_scheme(
    "quanto", codes="weight._data weight._data._data", parts="weight._scale weight._shift weight._zeropoint"
)
HQQ = _make_scheme(
    "hqq",
    codes="W_q",
    parts="""
        scale zero shape nbits group_size axis packing unpack_view_dtype view_as_float quant_scale quant_zero
        compute_dtype offload_meta encoded_state_dict stores_quant_config channel_wise optimize round_zero
        meta.scale meta.zero
    """,
)
