"""Merges each LoRA layer of a PEFT adapter into the tensor that it adapts.

`merge_module` takes the layers of `target_modules`: linear layers, embeddings, convolutions and torch's attention.
`merge_parameters` takes those of `target_parameters`, which adapt bare tensors such as stacked experts.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.adapters.contents import LoraConfig, LoraLayer
from ckptool.assembly.adapters.model import AdaptedModel, Place
from ckptool.assembly.adapters.pieces import FactorCache, LowRankUpdate, Magnitudes, Update
from ckptool.assembly.derived import Operand
from ckptool.conventions import CONV1D_MODEL_TYPES, has_conv1d_name
from ckptool.errors import UnsupportedError
from ckptool.tensors.selection import Shape

_FUSED_MODULES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
"""transformers stacks each of these parameters from modules that files store for each expert, in either spelling."""
_TRANSPOSED_MODEL_TYPES = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")
"""The experts of these models tell PEFT that they are stored as [experts, inputs, outputs]."""
_FIRST_RELEASE_WITH_BOTH_LAYOUTS = (0, 20)
"""Earlier releases of PEFT may have taken every stack for [experts, inputs, outputs]."""
_MAX_PARAMETERS = 6
"""Every order of a module's targeted parameters is tried, so their number is bounded."""


class TargetedParameter(Struct):
    """A parameter of the model that `target_parameters` names."""

    name: str
    """The adapter's name for it."""
    shape: Shape
    stored_as: str | None = None
    """The base's name for it, unless the base stores each expert apart."""
    expert_modules: Sequence[str] = ()
    """Otherwise, the modules of an expert whose weights, one below the other, make that expert's matrix."""


class Orientations:
    """The orientation of one model's square weights: [outputs, inputs], or transposed as in GPT-2's `Conv1D`.

    PEFT goes by the layer's class and overrides `fan_in_fan_out`, so the config cannot be trusted, and one model can
    have both kinds. Shapes tell for every other weight, so a square one goes by what those show.
    """

    def __init__(self, model: AdaptedModel, layers: Sequence[LoraLayer]) -> None:
        self._model = model
        self._seen_in_conv1d: set[bool] = set()
        """For each layer that is named like a `Conv1D` and is not square, whether it is transposed."""
        self._seen_in_others: set[bool] = set()
        for name, entry in model.base.entries.items():
            bias = model.base.entries.get(name.removesuffix("weight") + "bias")
            if bias and len(bias.shape) == 1:
                self._record(name.removesuffix(".weight"), entry.shape, outputs=bias.shape[0])
        for layer in layers:
            weight = model.base.entries.get(model.names.find(f"{layer.module}.weight") or "")
            if weight and not layer.is_embedding and layer.b.shape:
                self._record(layer.module, weight.shape, outputs=layer.b.shape[0])

    def is_transposed(self, module: str) -> bool:
        """Return whether the square weight of a module is stored as [inputs, outputs]."""
        model_type = self._model.model_config.get("model_type")
        is_named_as_conv1d = has_conv1d_name(module)
        if model_type in CONV1D_MODEL_TYPES:
            return is_named_as_conv1d
        seen = self._seen_among_peers(module)
        if model_type and not is_named_as_conv1d and seen != {True}:
            return False
        if len(seen) == 1:
            return next(iter(seen))
        flag = self._model.config.fan_in_fan_out
        if seen or (is_named_as_conv1d and not flag):
            cause = "it is square, and nothing shows whether it is stored as [inputs, outputs] or the other way round"
            hint = "Put the model's config.json beside it."
            raise UnsupportedError(cause, path=self._model.base.path, tensor=f"{module}.weight", hint=hint)
        return flag

    def _record(self, module: str, shape: Sequence[int], outputs: int) -> None:
        if len(shape) == 2 and shape[0] != shape[1] and outputs in shape:
            self._seen_among_peers(module).add(outputs == shape[1])

    def _seen_among_peers(self, module: str) -> set[bool]:
        return self._seen_in_conv1d if has_conv1d_name(module) else self._seen_in_others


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
    model.add_update(Place(name), update, Magnitudes(layer.magnitudes, is_transposed) if layer.magnitudes else None)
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
    model.add_difference(Place(name), bias, Update(scale=scale))


def find_parameters(model: AdaptedModel, module: str) -> list[TargetedParameter]:
    """Return the parameters of a module that `target_parameters` names."""
    parameters = []
    children = model.names.list_children(module)
    for child in children:
        name = f"{module}.{child}"
        if model.config.targets_parameter(name) and model.find(name):
            found = model.require_intact(name)
            if model.holds_codes(found):
                raise model.quantized_error(found)
            parameters.append(TargetedParameter(name, model.entries[found].shape, stored_as=found))
        elif child.endswith("_blocks") and model.config.targets_parameter(name.removesuffix("_blocks")):
            raise model.quantized_error(name)
    for fused_name, spellings in _FUSED_MODULES.items():
        name = f"{module}.{fused_name}"
        for modules in spellings:
            if model.config.targets_parameter(name) and modules[0] in model.names.list_children(f"{module}.0"):
                model.require_floats(f"{module}.0.{modules[0]}")
                first = model.entries[model.require_intact(f"{module}.0.{modules[0]}.weight")]
                if len(first.shape) == 2:
                    experts = sum(child.isdecimal() for child in children)
                    shape = (experts, first.shape[0] * len(modules), first.shape[1])
                    parameters.append(TargetedParameter(name, shape, expert_modules=modules))
    return parameters


def merge_parameters(
    model: AdaptedModel, layers: Sequence[LoraLayer], parameters: Sequence[TargetedParameter], cache: FactorCache
) -> None:
    """Add the updates of one module's layers to the module's targeted parameters.

    An adapter names only the module of such a layer. Which parameter it belongs to, and which way round that is stored,
    follows from the shapes.
    """
    ordered, is_transposed = _match_layers_to_parameters(model, layers, parameters)
    for layer, parameter in zip(layers, ordered, strict=True):
        is_stack = len(parameter.shape) == 3
        update = LowRankUpdate(
            a=layer.a,
            b=layer.b,
            scale=model.config.scale_of(parameter.name),
            is_transposed=is_transposed and is_stack,
            experts=parameter.shape[0] if is_stack else 1,
            outputs=range(layer.b.shape[0]),
            cache=cache,
        )
        if parameter.stored_as is None:
            _merge_separate_experts(model, layer, parameter, update)
        elif is_stack:
            updates = [replace(update, expert=expert) for expert in range(update.experts)]
            model.add_to_stack(Place(parameter.stored_as), updates, update.operands)
        else:
            model.add_update(Place(parameter.stored_as), update)


def _match_layers_to_parameters(
    model: AdaptedModel, layers: Sequence[LoraLayer], parameters: Sequence[TargetedParameter]
) -> tuple[Sequence[TargetedParameter], bool]:
    """Return the parameter of each layer, and whether stacks are stored as [experts, inputs, outputs]."""
    orders: dict[bool, list[Sequence[TargetedParameter]]] = {}
    if len(layers) == len(parameters) <= _MAX_PARAMETERS:
        for order in permutations(parameters):
            pairs = list(zip(layers, order, strict=True))
            for is_transposed in (False, True):
                if all(_fits(model, layer, parameter, is_transposed) for layer, parameter in pairs):
                    orders.setdefault(is_transposed, []).append(order)
    if not orders:
        factors = ", ".join(f"{list(layer.b.shape)} and {list(layer.a.shape)}" for layer in layers)
        shapes = ", ".join(str(list(parameter.shape)) for parameter in parameters)
        raise model.misfit_error(
            parameters[0].name, f"its factors are {factors}, and the targeted parameters are {shapes}"
        )
    is_transposed = next(iter(orders))
    if len(orders) > 1 and any(len(parameter.shape) == 3 for parameter in parameters):
        is_transposed = _is_square_stack_transposed(model, parameters[0].name)
    if len(orders[is_transposed]) > 1:
        cause = "several target_parameters of its module have one shape, and the adapter does not say which is which"
        raise UnsupportedError(cause, path=model.base.path, tensor=parameters[0].name)
    return orders[is_transposed][0], is_transposed


def _fits(model: AdaptedModel, layer: LoraLayer, parameter: TargetedParameter, is_transposed: bool) -> bool:
    if len(parameter.shape) == 2:
        experts, outputs, inputs = 1, *parameter.shape
    elif len(parameter.shape) != 3 or not parameter.shape[0]:
        return False
    elif is_transposed:
        experts, inputs, outputs = parameter.shape
    else:
        experts, outputs, inputs = parameter.shape
    ranks = experts * model.config.rank_of(parameter.name)
    is_plain = not (layer.is_embedding or layer.bias or layer.magnitudes)
    return is_plain and layer.a.shape == (ranks, inputs) and layer.b.shape == (outputs, ranks)


def _is_square_stack_transposed(model: AdaptedModel, name: str) -> bool:
    """Return whether PEFT took a stack of square matrices for transposed."""
    if model.model_config.get("model_type") in _TRANSPOSED_MODEL_TYPES:
        return True
    if model.config.release < _FIRST_RELEASE_WITH_BOTH_LAYOUTS:
        cause = "its experts are square, and which way round they were adapted depends on the release of PEFT"
        raise UnsupportedError(cause, path=model.base.path, tensor=name)
    if "model_type" not in model.model_config:
        cause = "its experts are square, and only the model's type shows which way round they are stored"
        raise UnsupportedError(cause, path=model.base.path, tensor=name, hint="Put the model's config.json beside it.")
    return False


def _merge_separate_experts(
    model: AdaptedModel, layer: LoraLayer, parameter: TargetedParameter, update: LowRankUpdate
) -> None:
    experts, fused_rows, columns = parameter.shape
    rows = fused_rows // len(parameter.expert_modules)
    if update.is_transposed:
        cause = "the adapter takes these experts for transposed, and the base stores them one by one"
        raise UnsupportedError(cause, path=model.base.path, tensor=parameter.name)
    for expert in range(experts):
        for position, expert_module in enumerate(parameter.expert_modules):
            module = f"{layer.module}.{expert}.{expert_module}"
            model.require_floats(module)
            name = model.require(f"{module}.weight")
            if name is None:
                continue
            if model.entries[name].shape != (rows, columns):
                raise model.misfit_error(name, f"it takes every expert for {[rows, columns]}")
            own_update = replace(update, expert=expert, outputs=range(position * rows, (position + 1) * rows))
            model.add_update(Place(name), own_update)
