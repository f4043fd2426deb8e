"""Checks what ComfyUI records of each layer: JSON in a tensor called `comfy_quant`, or in the file's metadata.

Its FP8 weights are ordinary. Its other formats have tiled scales or rotated inputs, which the shapes do not show.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from ckptool.assembly.quantized.known_settings import COMFYUI_SETTINGS, find_unknown_setting
from ckptool.assembly.quantized.scheme import Layer, read_descriptor
from ckptool.errors import UnsupportedError


class _Metadata(Struct):
    layers: dict[str, dict[str, Any]] = {}


def require_plain_layout(layer: Layer) -> None:
    """Refuse a weight of which ComfyUI's settings say more than that it is FP8."""
    try:
        place, settings = _find_settings(layer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnsupportedError(f"its ComfyUI settings cannot be read ({error})") from error
    if setting := find_unknown_setting(settings, COMFYUI_SETTINGS):
        raise UnsupportedError(f"the setting {setting} in its {place} is not supported")


def _find_settings(layer: Layer) -> tuple[str, dict[str, Any]]:
    """Return where the settings of a layer are, and the settings, which are empty if it has none."""
    if marker := layer.find("comfy_quant", ("uint8",)):
        return "comfy_quant", msgspec.json.decode(bytes(read_descriptor(marker)), type=dict[str, Any])
    layers = _parse_metadata(str(layer.config.metadata.get("_quantization_metadata", "{}"))).layers
    module = layer.name.removesuffix(".weight")
    while layers and module and module not in layers:  # The metadata may leave out a prefix such as `model.`.
        module = module.partition(".")[2]
    return "file's _quantization_metadata", layers.get(module, {})


@lru_cache(maxsize=1)
def _parse_metadata(text: str) -> _Metadata:
    return msgspec.json.decode(text, type=_Metadata)
