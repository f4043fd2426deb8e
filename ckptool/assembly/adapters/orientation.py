"""Decides whether a linear layer stores its weight as [outputs, inputs], or transposed as GPT-2's `Conv1D` does.

PEFT goes by the layer's class and overrides `fan_in_fan_out`, so the config cannot be trusted, and one model can have
both kinds. Shapes tell for every weight but a square one.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptool.assembly.adapters.contents import LoraLayer
from ckptool.assembly.adapters.model import AdaptedModel
from ckptool.assembly.conv1d import CONV1D_MODEL_TYPES, has_conv1d_name
from ckptool.errors import UnsupportedError


class Orientations:
    """Tells the orientation of the square weights of one model, from what its other weights show."""

    def __init__(self, model: AdaptedModel, layers: Sequence[LoraLayer]) -> None:
        self._model = model
        self._seen_in_conv1d: set[bool] = set()
        """For each layer that is named like a `Conv1D` and is not square, this has whether it is transposed."""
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
