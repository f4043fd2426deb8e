"""Names the family of a diffusion model, or of an adapter for one, from the names and shapes of its tensors.

A family is a set of shapes, so its fine-tunes belong to it. One marker is enough, since an adapter may be for a single
block. But many models have borrowed a family's blocks, so nothing else in the file may contradict it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from math import prod
from typing import NamedTuple

from ckptool.assembly.dialects import split_name
from ckptool.patterns import compile_lazily
from ckptool.tensors.selection import Shape


class _Marker(NamedTuple):
    family: str
    name: str
    """A regular expression for the end of a name, less `.weight`. Its `.` also matches kohya's `_`."""
    shapes: Collection[Shape]
    depth: int | None = None
    """How many blocks the family has of the kind that the group of `name` numbers."""


_UNET_TEXT = r"(?:blocks.\d+|mid(?:dle)?.block).(?:1|attentions.\d+).transformer.blocks.\d+.attn2.to.[kv]"
_OPEN_CLIP_G = r"model.transformer.resblocks.9.mlp.c_proj.bias"
_SD3_BLOCK = r"joint.blocks.(\d+).(?:x|context).block.(?:attn.qkv|attn.proj|mlp.fc1)"
_SD3_MODULATION = r"joint_blocks.0.context_block.adaLN_modulation.1.bias"
_FLUX_DOUBLE = r"double.blocks.(\d+).(?:(?:img|txt).(?:attn.qkv|attn.proj|mlp.0)|processor.qkv.lora1)"
_FLUX_SINGLE = r"single.(?:transformer.)?blocks.(\d+).(?:linear[12]|attn.to.[qkv]|proj.mlp|proj.out)"
_DIFFUSERS_BLOCK = r"(?<!single.)transformer.blocks.(\d+).attn.to.[qkv]"
_WAN_BLOCK = r"(?<!transformer_)(?<!vace_)blocks.(\d+).(?:(?:self|cross).attn|attn[12].to).[qkv]"
_MARKERS = (
    _Marker("Stable Diffusion 1", _UNET_TEXT, [(320, 768), (640, 768), (1280, 768)]),
    _Marker("Stable Diffusion 1", r"cond_stage_model.transformer.*position_embedding", [(77, 768)]),
    _Marker("Stable Diffusion 2", _UNET_TEXT, [(320, 1024), (640, 1024), (1280, 1024)]),
    _Marker("Stable Diffusion 2", r"cond_stage_model.model.token_embedding", [(49408, 1024)]),
    _Marker("Stable Diffusion XL", _UNET_TEXT, [(640, 2048), (1280, 2048)]),
    _Marker("Stable Diffusion XL", rf"conditioner.embedders.1.{_OPEN_CLIP_G}", [(1280,)]),
    _Marker("Stable Diffusion XL refiner", _UNET_TEXT, [(768, 1280), (1536, 1280)]),
    _Marker("Stable Diffusion XL refiner", rf"conditioner.embedders.0.{_OPEN_CLIP_G}", [(1280,)]),
    _Marker("Stable Diffusion 3", _SD3_BLOCK, [(1536, 1536), (3 * 1536, 1536), (4 * 1536, 1536)], 24),
    _Marker("Stable Diffusion 3", _SD3_BLOCK, [(2432, 2432), (3 * 2432, 2432), (4 * 2432, 2432)], 38),
    _Marker("Stable Diffusion 3", _SD3_MODULATION, [(6 * 1536,), (6 * 2432,)]),
    _Marker("Stable Diffusion 3", _DIFFUSERS_BLOCK, [(1536, 1536)], 24),
    _Marker("Stable Diffusion 3", _DIFFUSERS_BLOCK, [(2432, 2432)], 38),
    _Marker("Flux", _FLUX_DOUBLE, [(3072, 3072), (3 * 3072, 3072), (4 * 3072, 3072)], 19),
    _Marker("Flux", _FLUX_SINGLE, [(3072, 3072), (4 * 3072, 3072), (7 * 3072, 3072), (3072, 5 * 3072)], 38),
    _Marker("Flux", r"double_blocks.(\d+).img_attn.norm.key_norm.scale", [(128,)], 19),
    _Marker("Flux", _DIFFUSERS_BLOCK, [(3072, 3072)], 19),
    _Marker("Wan", _WAN_BLOCK, [(1536, 1536), (3072, 3072)], 30),
    _Marker("Wan", _WAN_BLOCK, [(5120, 5120)], 40),
    _Marker("Wan", r"head.modulation", [(1, 2, 1536), (1, 2, 3072), (1, 2, 5120)]),
)
_MAY_BE_MARKER = compile_lazily(r"block|cond_stage_model|modulation")
_OTHER_MODEL = compile_lazily(
    r"controlnet|control_model|ctrl_to_base|zero_convs|input_hint_block|pos_embed_input"  # ControlNets.
    r"|motion_modules|temporal_transformer|time_stack|temp_attentions"  # Video UNets.
    r"|input.blocks.[36].1.transformer"  # A UNet with attention where Stable Diffusion's has its downsamplers.
    r"|encoder_hid_proj|distilled_guidance|time_embed.timestep_embedder"  # Kolors, Chroma, Bria.
    r"|joint_transformer"  # AuraFlow.
    r"|token_refiner|\.img_attn_qkv|img_mlp.net|stream_modulation|to_qkv_mlp"  # HunyuanVideo, Qwen-Image, Flux 2.
)
_OUTSIDE_BLOCKS = compile_lazily(r"(?<![^._])(?:final_layer.linear|norm_out.linear|head.head|condition_embedder)[._]")
_MIN_BLOCKS_OF_WHOLE_MODEL = 5
_MIN_REAL_WIDTH = 256
"""A narrower layer is no other model's: it is half an update, or a stand-in."""
_PARTS_WITH_ROWS = ("up", "hada_w1_a", "lokr_w1", "lokr_w1_a", "lokr_w2", "lokr_w2_a")
_PARTS_WITH_COLUMNS = ("down", "hada_w1_b", "lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b")


def find_family(shapes: Mapping[str, Shape]) -> str | None:
    """Return the family of the model or adapter whose tensors have these shapes, or None unless just one fits."""
    layers = _measure_layers({name: shape for name, shape in shapes.items() if _MAY_BE_MARKER.search(name)})
    families: set[str] = set()
    named: set[str] = set()
    fitting: set[str] = set()
    for marker in _MARKERS:
        pattern = re.compile(rf"(?<![^._]){marker.name}$")
        matches = {name: match for name in layers if (match := pattern.search(name))}
        named.update(matches)
        if fits := [name for name in matches if layers[name] in marker.shapes]:
            if marker.depth and _has_other_depth({float(matches[name][1]) for name in fits}, marker.depth, shapes):
                return None
            families.add(marker.family)
            fitting.update(fits)
    has_other_width = any(len(layers[name]) == 2 and min(layers[name]) >= _MIN_REAL_WIDTH for name in named - fitting)
    if len(families) != 1 or has_other_width or any(map(_OTHER_MODEL.search, shapes)) or _is_half_a_unet(shapes):
        return None
    return families.pop()


def _is_half_a_unet(names: Collection[str]) -> bool:
    """Return whether the names run from a UNet's start to its middle and end there, as a ControlNet's do."""
    has_start, has_middle, has_end = (
        any(part in name for name in names) for part in ("time_embedding", "mid_block", "up_blocks")
    )
    return has_start and has_middle and not has_end


def _has_other_depth(blocks: Collection[float], depth: int, names: Collection[str]) -> bool:
    """Return whether a block lies beyond `depth`, or the blocks are those of a whole model that ends before it."""
    is_unbroken = len(blocks) == max(blocks) + 1
    if is_unbroken and _MIN_BLOCKS_OF_WHOLE_MODEL <= len(blocks) < depth:
        return any(map(_OUTSIDE_BLOCKS.search, names))
    return max(blocks) >= depth


def _measure_layers(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each tensor, with a module's weight in the place of the adapter's tensors for it."""
    layers = {}
    parts_of_module: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        if split := split_name(name):
            parts_of_module[split[0]][split[1]] = shape
        else:
            layers[name.removesuffix(".weight")] = shape
    return layers | {module: parts.get("diff") or _measure_update(parts) for module, parts in parts_of_module.items()}


def _measure_update(parts: Mapping[str, Shape]) -> Shape:
    """Return the rows and columns of a linear layer's update. LoKr's is the Kronecker product of two matrices."""
    rows = [parts[part][:1] for part in _PARTS_WITH_ROWS if part in parts]
    columns = [parts[part][1:] for part in _PARTS_WITH_COLUMNS if part in parts]
    return prod(map(prod, rows)), prod(map(prod, columns))
