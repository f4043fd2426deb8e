"""Names the family of a diffusion model, or of an adapter for one, from the names and shapes of its tensors.

A family is a set of shapes, so its fine-tunes belong to it. Each marker lies where a ControlNet, which copies the start
of a model, has nothing: in a UNet's second half, or in a transformer's last block.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from ckptool.assembly.dialects import split_name
from ckptool.tensors.selection import Shape


class _Marker(NamedTuple):
    family: str
    module: str
    """A regular expression for the end of a linear layer's name. Its `.` also matches the `_` that kohya puts there."""
    shape: tuple[int, int]
    last_block: int | None = None
    """The highest number that the group of `module` must reach."""


_UNET_TEXT_KEYS = r"(?:output|up).blocks.\d+.(?:1|attentions.\d+).transformer.blocks.\d+.attn2.to.k"
_SD3_QKV = r"joint.blocks.(\d+).x.block.attn.qkv"
_DIFFUSERS_QUERIES = r"(?<!single.)transformer.blocks.(\d+).attn.to.q"
_WAN_QUERIES = r"(?<!transformer_)(?<!vace_)blocks.(\d+).(?:self.attn|attn1.to).q"
_MARKERS = (
    _Marker("Stable Diffusion 1", _UNET_TEXT_KEYS, (1280, 768)),
    _Marker("Stable Diffusion 2", _UNET_TEXT_KEYS, (1280, 1024)),
    _Marker("Stable Diffusion XL", _UNET_TEXT_KEYS, (1280, 2048)),
    _Marker("Stable Diffusion XL refiner", _UNET_TEXT_KEYS, (1536, 1280)),
    _Marker("Stable Diffusion 3", _SD3_QKV, (3 * 1536, 1536), 23),
    _Marker("Stable Diffusion 3", _SD3_QKV, (3 * 2432, 2432), 37),
    _Marker("Stable Diffusion 3", _DIFFUSERS_QUERIES, (1536, 1536), 23),
    _Marker("Stable Diffusion 3", _DIFFUSERS_QUERIES, (2432, 2432), 37),
    _Marker("Flux", r"double.blocks.(\d+).(?:img.attn.qkv|processor.qkv.lora1)", (3 * 3072, 3072), 18),
    _Marker("Flux", r"single.blocks.(\d+).linear1", (7 * 3072, 3072), 37),
    _Marker("Flux", _DIFFUSERS_QUERIES, (3072, 3072), 18),
    _Marker("Flux", r"single.transformer.blocks.(\d+).attn.to.q", (3072, 3072), 37),
    _Marker("Wan", _WAN_QUERIES, (1536, 1536), 29),
    _Marker("Wan", _WAN_QUERIES, (3072, 3072), 29),
    _Marker("Wan", _WAN_QUERIES, (5120, 5120), 39),
)
_OTHER_MODEL = re.compile(
    r"controlnet|ctrl_to_base|motion_modules|temporal_transformer|time_stack|temp_attentions|encoder_hid_proj"
    r"|distilled_guidance|time_embed.timestep_embedder"
)
"""Parts of models that have a family's markers too: ControlNets, video UNets, Kolors, Chroma and Bria."""
_PARTS_WITH_ROWS = ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "lokr_w2", "lokr_w2_a")
_PARTS_WITH_COLUMNS = ("down", "hada_w1_b", "lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b")


def find_family(shapes: Mapping[str, Shape]) -> str | None:
    """Return the family of the model or adapter whose tensors have these shapes, or None unless just one fits."""
    layers = _measure_layers({name: shape for name, shape in shapes.items() if "blocks" in name})
    families = set()
    for marker in _MARKERS:
        if matches := _match_layers(layers, marker):
            if marker.last_block is not None and max(float(match[1]) for match in matches) != marker.last_block:
                return None  # Many models have borrowed a family's block, and differ only in their depth.
            families.add(marker.family)
    return families.pop() if len(families) == 1 and not any(map(_OTHER_MODEL.search, shapes)) else None


def _match_layers(layers: Mapping[str, Shape], marker: _Marker) -> list[re.Match[str]]:
    pattern = rf"(?<![^._]){marker.module}$"
    return [match for name, shape in layers.items() if shape == marker.shape and (match := re.search(pattern, name))]


def _measure_layers(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each module's weight, or of the weight that an adapter's tensors are made for."""
    layers = {}
    parts_of_module: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        if split := split_name(name):
            parts_of_module[split[0]][split[1]] = shape
        elif name.endswith(".weight"):
            layers[name.removesuffix(".weight")] = shape
    return layers | {module: _measure_update(parts) for module, parts in parts_of_module.items()}


def _measure_update(parts: Mapping[str, Shape]) -> Shape:
    """Return the rows and columns of a linear layer's update. LoKr's is the Kronecker product of two matrices."""
    rows = [parts[part][:1] for part in _PARTS_WITH_ROWS if part in parts]
    columns = [parts[part][1:] for part in _PARTS_WITH_COLUMNS if part in parts]
    return prod(map(prod, rows)), prod(map(prod, columns))
