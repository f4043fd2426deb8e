"""Merges the LoRA layers of `target_modules`: linear layers, embeddings, convolutions and torch's attention."""

from __future__ import annotations

from ckptool.assembly.adapters.config import LoraConfig
from ckptool.assembly.adapters.contents import LoraLayer
from ckptool.assembly.adapters.model import AdaptedModel
from ckptool.assembly.adapters.orientation import Orientations
from ckptool.assembly.adapters.pieces import BiasPiece, ColumnDoraPiece, LoraPiece, RowDoraPiece
from ckptool.assembly.adapters.update import FactorCache, LowRankUpdate
from ckptool.assembly.derived import Operand
from ckptool.tensors.selection import Shape


def merge_module(model: AdaptedModel, layer: LoraLayer, orientations: Orientations, cache: FactorCache) -> None:
    """Add a layer's update to the weight of its module, and its bias to the module's bias."""
    model.require_floats(layer.module)
    name = model.require(_name_parameter(model, layer.module, "weight"))
    if name is None:
        return
    shape = model.entries[name].shape
    target, scale = _find_target_and_scale(model, layer)
    is_transposed = _is_transposed(layer, shape, orientations)
    _require_fit(model, layer, name, rank=model.config.rank_of(target), is_transposed=is_transposed)
    model.untie(name)
    outputs = range(layer.b.shape[0])
    update = LowRankUpdate(a=layer.a, b=layer.b, scale=scale, is_transposed=is_transposed, outputs=outputs, cache=cache)
    if layer.magnitudes:
        piece_type = ColumnDoraPiece if is_transposed else RowDoraPiece
        sources = [layer.a, layer.b, layer.magnitudes]
        model.apply_update(name, piece_type, sources, update=update, magnitudes=layer.magnitudes)
    else:
        model.apply_update(name, LoraPiece, [layer.a, layer.b], update=update)
    if layer.bias:
        _merge_bias(model, layer.module, layer.bias, scale)


def _name_parameter(model: AdaptedModel, module: str, parameter: str) -> str:
    """Return the name of a module's weight or bias. `MultiheadAttention` has names of its own for them."""
    attention_name = f"{module}.in_proj_{parameter}"
    return attention_name if model.find(attention_name) else f"{module}.{parameter}"


def _find_target_and_scale(model: AdaptedModel, layer: LoraLayer) -> tuple[str, float]:
    """Return the name by which the config knows a layer, and the layer's scale."""
    config = model.config
    if not layer.depth:
        return layer.module, config.scale_of(layer.module)
    # A targeted `MultiheadAttention` adapts its `out_proj` too, with its own rank and alpha.
    attention = layer.module.rpartition(".")[0]
    return attention, config.scale_of(attention) * (2 if _applied_out_proj_twice(config) else 1)


def _applied_out_proj_twice(config: LoraConfig) -> bool:
    """Return whether the PEFT that trained the adapter had this fault, for which later releases make up."""
    first_fixed = (0, 21, 1) if "dev" in config.peft_version else (0, 22, 0)
    return config.release < first_fixed


def _is_transposed(layer: LoraLayer, shape: Shape, orientations: Orientations) -> bool:
    if layer.is_embedding:
        return True
    if len(shape) != 2:
        return False
    if shape[0] == shape[1]:
        return orientations.is_transposed(layer.module)
    return layer.b.shape[:1] + layer.a.shape[1:] == shape[::-1]


def _require_fit(model: AdaptedModel, layer: LoraLayer, name: str, *, rank: int, is_transposed: bool) -> None:
    shape = model.entries[name].shape
    a, b = layer.a.shape, layer.b.shape
    factors = f"its factors are {list(b)} and {list(a)}"
    if len(shape) < 2 or len(a) != len(shape) or len(b) != len(shape) or (is_transposed and len(shape) != 2):
        raise model.misfit_error(name, f"{factors}, and the base's weight is {list(shape)}")
    outputs, *inputs = shape[::-1] if is_transposed else shape
    ones = (1,) * (len(shape) - 2)
    if ones and b[1] < a[0] and a[1] * b[1] == shape[1] * a[0]:
        raise model.misfit_error(name, "this is a convolution with groups, which PEFT cannot merge either")
    if a[1:] != tuple(inputs) or b != (outputs, a[0], *ones):
        raise model.misfit_error(name, f"{factors}, and the base's weight is {list(shape)}")
    if a[0] != rank:
        raise model.misfit_error(name, f"{factors}, and its config gives them the rank {rank}")
    if layer.magnitudes and layer.magnitudes.shape != ((1, outputs, *ones) if ones else (outputs,)):
        raise model.misfit_error(name, f"its magnitudes are {list(layer.magnitudes.shape)}, for {outputs} outputs")


def _merge_bias(model: AdaptedModel, module: str, bias: Operand, scale: float) -> None:
    name = model.require(f"{module}.bias")
    if name is None:
        return
    shape = model.entries[name].shape
    if shape != bias.shape or model.holds_codes(name):
        found = f"{model.entries[name].dtype} {list(shape)}"
        raise model.misfit_error(name, f"its lora_B.bias is {list(bias.shape)}, and the base's bias is {found}")
    model.apply_update(name, BiasPiece, [bias], scale=scale)
