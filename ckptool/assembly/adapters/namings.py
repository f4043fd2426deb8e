"""Finds the tensors of a base that a module of a diffusion or MLX adapter means.

kohya writes `_` for each dot of a name, which cannot be undone. So all names are flattened in that way, and looked up
by their component, such as the first text encoder. Most diffusion models also have two namings: that of their
authors, which single files keep, and that of diffusers. Where the two sides differ, the former is translated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from ckptool.assembly.adapters.model import AdaptedModel, Place
from ckptool.conventions import strip_wrappers
from ckptool.patterns import compile_lazily
from ckptool.storage.system import cached_property
from ckptool.tensors.selection import Shape

_PREFIXES_OF_COMPONENT = {
    # kohya's, then diffusers', then those of single files and ComfyUI.
    "denoiser": r"lora_(unet|transformer)_|(unet|transformer|diffusion_model)\.",
    "text_1": r"lora_te1?_|text_encoder\.|cond_stage_model\.(transformer|model)\."
    r"|(conditioner\.embedders\.0|(text_encoders\.)?clip_[lh])\.transformer\.",
    "text_2": r"lora_te2_|text_encoder_2\.|conditioner\.embedders\.\d\.model\.|(text_encoders\.)?clip_g\.transformer\.",
    "text_3": r"lora_te3_|text_encoder_3\.|(text_encoders\.)?(um)?t5xxl\.transformer\.",
    "language": r"language_model\.(model\.)?",
    "whole": r"lycoris_|base_model\.model\.",
}
_PREFIX = compile_lazily("|".join(f"(?P<{name}>{prefixes})" for name, prefixes in _PREFIXES_OF_COMPONENT.items()))
_WHOLE = "whole"
"""The component of a name that has no prefix."""

# These tables give diffusers' name for each original one. Several names mean that the original fuses their rows.
_SWAPPED_HALVES = "final_layer_adaLN_modulation_1"
"""Flux has a shift and then a scale in these rows, and diffusers has them the other way round."""
_OUTSIDE_BLOCKS = {
    # The UNet of Stable Diffusion 1, 2 and XL.
    "input_blocks_0_0": "conv_in",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
    "out_0": "conv_norm_out",
    "out_2": "conv_out",
    # Flux.
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_text_embed_timestep_embedder_linear_1",
    "time_in_out_layer": "time_text_embed_timestep_embedder_linear_2",
    "vector_in_in_layer": "time_text_embed_text_embedder_linear_1",
    "vector_in_out_layer": "time_text_embed_text_embedder_linear_2",
    "guidance_in_in_layer": "time_text_embed_guidance_embedder_linear_1",
    "guidance_in_out_layer": "time_text_embed_guidance_embedder_linear_2",
    "final_layer_linear": "proj_out",
    _SWAPPED_HALVES: "norm_out_linear",
    # Wan.
    "text_embedding_0": "condition_embedder_text_embedder_linear_1",
    "text_embedding_2": "condition_embedder_text_embedder_linear_2",
    "time_embedding_0": "condition_embedder_time_embedder_linear_1",
    "time_embedding_2": "condition_embedder_time_embedder_linear_2",
    "time_projection_1": "condition_embedder_time_proj",
    "head_head": "proj_out",
}
_RESNET = {
    "in_layers_0": "norm1",
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_0": "norm2",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}
_FLUX_DOUBLE_BLOCK = {
    "img_attn_qkv": "attn_to_q attn_to_k attn_to_v",
    "img_attn_proj": "attn_to_out_0",
    "img_mlp_0": "ff_net_0_proj",
    "img_mlp_2": "ff_net_2",
    "img_mod_lin": "norm1_linear",
    "txt_attn_qkv": "attn_add_q_proj attn_add_k_proj attn_add_v_proj",
    "txt_attn_proj": "attn_to_add_out",
    "txt_mlp_0": "ff_context_net_0_proj",
    "txt_mlp_2": "ff_context_net_2",
    "txt_mod_lin": "norm1_context_linear",
}
_FLUX_SINGLE_BLOCK = {
    "linear1": "attn_to_q attn_to_k attn_to_v proj_mlp",
    "linear2": "proj_out",
    "modulation_lin": "norm_linear",
}
_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out_0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_BLOCK = {
    **{f"self_attn_{old}": f"attn1_{new}" for old, new in _WAN_ATTENTION.items()},
    **{f"cross_attn_{old}": f"attn2_{new}" for old, new in _WAN_ATTENTION.items()},
    "cross_attn_k_img": "attn2_add_k_proj",
    "cross_attn_v_img": "attn2_add_v_proj",
    "ffn_0": "ffn_net_0_proj",
    "ffn_2": "ffn_net_2",
    "norm3": "norm2",
}
_OPEN_CLIP_BLOCK = {
    "attn_in_proj": "self_attn_q_proj self_attn_k_proj self_attn_v_proj",
    "attn_out_proj": "self_attn_out_proj",
    "mlp_c_fc": "mlp_fc1",
    "mlp_c_proj": "mlp_fc2",
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
}
_BLOCKS = {
    "double_blocks": ("transformer_blocks", _FLUX_DOUBLE_BLOCK),
    "single_blocks": ("single_transformer_blocks", _FLUX_SINGLE_BLOCK),
    "blocks": ("blocks", _WAN_BLOCK),
    "transformer_resblocks": ("encoder_layers", _OPEN_CLIP_BLOCK),
}
_BLOCK = compile_lazily(r"(\D+)_(\d{1,9})_(.+)")
_UNET_LEVEL_END = compile_lazily(
    r"(?:.*\.)?(?:input_blocks\.(\d\d?)\.0\.op|up_blocks\.0\.resnets\.(\d\d?)\.conv1)\.weight"
)


class Link(NamedTuple):
    """A place in the base, and the outputs of the adapter's module that belong there."""

    place: Place
    outputs: range | None = None
    """None for all of them."""


class Match(NamedTuple):
    """What a module of the adapter changes."""

    shape: Shape
    """That of the module's weight in the model on which the adapter was trained."""
    links: list[Link]
    """Empty if the weight is lost with its shard."""


class _Key(NamedTuple):
    component: str
    path: str


def split_component(name: str) -> tuple[str, str]:
    """Return the component that a name's prefix gives, and the rest of the name."""
    unwrapped = strip_wrappers(name)
    match = _PREFIX.match(unwrapped)
    if match is None:
        return _WHOLE, name
    path = unwrapped[match.end() :]
    is_t5 = path.startswith(("encoder.block.", "encoder_block_"))  # A pipeline may have it in any position.
    return "text_3" if is_t5 and match.lastgroup != _WHOLE else str(match.lastgroup), path


def _flatten(path: str) -> str:
    return path.replace(".", "_").removeprefix("text_model_")  # transformers 5 has dropped CLIP's prefix.


def _iter_keys(module: str) -> Iterator[_Key]:
    """Yield the keys of a module, the most exact first."""
    component, path = split_component(module)
    yield _Key(component, _flatten(path))
    if component != _WHOLE:
        yield _Key(_WHOLE, _flatten(module))
    if (unwrapped := strip_wrappers(module)) != module:
        yield _Key(_WHOLE, _flatten(unwrapped))


def _name_module(tensor: str) -> str:
    """Return the module of a weight. A bare parameter counts as a module of its own."""
    return tensor[: -len(".weight")] if tensor.endswith((".weight", ".in_proj_weight")) else tensor


class ModuleIndex:
    """A base's weights, by every name under which an adapter may know them."""

    def __init__(self, model: AdaptedModel, modules: Collection[str]) -> None:
        """`modules` are all those of the adapter."""
        self._model = model
        self._names = [*model.base.entries, *model.base.lost]
        self._weights: dict[_Key, list[str]] = {}
        for name in self._names:
            if not name.endswith("bias") and model.base.role_of(name) in ("weight", "buffer"):
                for key in _iter_keys(_name_module(name)):
                    self._weights.setdefault(key, []).append(name)
        # Text encoders share their names, so one without a prefix is the one of which the base has the most modules.
        keys = [next(_iter_keys(module)) for module in modules]
        unmatched = [key for key in keys if key.component != "denoiser" and not self._has(key)]
        counts = Counter(key.component for key in unmatched if self._has(_Key(_WHOLE, key.path)))
        self._unprefixed_components = {"denoiser", max(counts, key=counts.__getitem__, default=None)}

    def find(self, module: str) -> Match | None:
        """Return what a module of the adapter changes, or None if the base has no such module."""
        keys = list(_iter_keys(module))
        component, path = keys[0]
        if component in self._unprefixed_components:
            keys.append(_Key(_WHOLE, path))
        elif component == _WHOLE:
            keys += [_Key("denoiser", key.path) for key in keys]
        for key in keys:
            if key in self._weights:
                return self._match_whole(self._choose(module, self._weights[key]))
        for key in keys:
            if key in self._translated:
                return self._match_share(module, key)
            if keys_of_parts := self._find_parts(key):
                names = [self._choose(module, self._weights[part]) for part in keys_of_parts]
                return self._match_swapped(names[0]) if key.path == _SWAPPED_HALVES else self._match_parts(names)
        return None

    def _has(self, key: _Key) -> bool:
        return key in self._weights or key in self._translated or bool(self._find_parts(key))

    def _find_parts(self, key: _Key) -> list[_Key]:
        """Return the keys in diffusers' naming of an original module, if the base has them all."""
        parts = [_Key(key.component, path) for path in self._translate(key.path)]
        return parts if all(part in self._weights for part in parts) else []

    def _choose(self, module: str, names: list[str]) -> str:
        """Return the one weight that a module means. Only its dots can decide between several."""
        if len(names) > 1 and "." in module:  # In a flattened name, each `_` may have been a dot.
            path = split_component(module)[1]
            exact = [name for name in names if _name_module(name) == module]
            names = exact or [name for name in names if split_component(_name_module(name))[1] == path] or names
        if len(names) > 1:
            raise self._model.misfit_error(names[0], f'its "{module}" could mean either this tensor or "{names[1]}"')
        return names[0]

    def _match_whole(self, name: str) -> Match:
        if name not in self._model.entries:
            return Match((), [])
        shape = self._model.entries[name].shape
        if name.endswith("text_projection") and len(shape) == 2:  # OpenCLIP multiplies by it from the right.
            return Match(shape[::-1], [Link(Place(name, is_transposed=True))])
        return Match(shape, [Link(Place(name))])

    def _match_share(self, module: str, key: _Key) -> Match:
        """Match a module of diffusers' to an original weight. Of those that it fuses, all but the last are square."""
        original = self._translated[key]
        name = self._choose(module, self._weights[original])
        paths = self._translate(original.path)
        if original.path == _SWAPPED_HALVES:
            return self._match_swapped(name)
        if len(paths) == 1:
            return self._match_whole(name)
        outputs, inputs = self._require_matrix(name)
        start = paths.index(key.path) * inputs
        rows = range(outputs)[start : None if key.path == paths[-1] else start + inputs]
        return Match((len(rows), inputs), [Link(Place(name, rows))])

    def _match_parts(self, names: list[str]) -> Match:
        """Match an original module to the weights into which diffusers splits it."""
        if len(names) == 1:
            return self._match_whole(names[0])
        shapes = [self._require_matrix(name) for name in names]
        if len({inputs for _, inputs in shapes}) > 1:
            raise self._model.misfit_error(names[0], f'it is fused with "{names[-1]}", but they differ in their inputs')
        edges = [0, *accumulate(outputs for outputs, _ in shapes)]
        links = [Link(Place(name), range(*span)) for name, span in zip(names, pairwise(edges), strict=True)]
        return Match((edges[-1], shapes[0][1]), links)

    def _match_swapped(self, name: str) -> Match:
        outputs, inputs = self._require_matrix(name)
        if outputs % 2:
            raise self._model.misfit_error(name, f"its {outputs} rows cannot be a scale and a shift")
        upper, lower = range(outputs // 2), range(outputs // 2, outputs)
        return Match((outputs, inputs), [Link(Place(name, upper), lower), Link(Place(name, lower), upper)])

    def _require_matrix(self, name: str) -> tuple[int, int]:
        shape = self._model.entries[self._model.require_intact(name)].shape
        if len(shape) != 2:
            raise self._model.misfit_error(name, f"it takes this tensor for a matrix, and the base's is {list(shape)}")
        return shape[0], shape[1]

    @cached_property
    def _translated(self) -> dict[_Key, _Key]:
        """The key of each original weight of the base, by its keys in diffusers' naming."""
        return {_Key(key.component, path): key for key in self._weights for path in self._translate(key.path)}

    def _translate(self, path: str) -> list[str]:
        """Return diffusers' names for a module in an original naming, or nothing if it is no such module."""
        if path in _OUTSIDE_BLOCKS:
            return [_OUTSIDE_BLOCKS[path]]
        match = _BLOCK.fullmatch(path)
        if match is None:
            return []
        blocks, number, rest = match[1], int(match[2]), match[3]
        if blocks in _BLOCKS:
            renamed, table = _BLOCKS[blocks]
            return [f"{renamed}_{number}_{name}" for name in table.get(rest, "").split()]
        if blocks == "middle_block":
            return [_translate_unet_layer("mid_block", number // 2, rest)]
        if blocks in ("input_blocks", "output_blocks"):
            level, position = divmod(number - 1 if blocks == "input_blocks" else number, self._blocks_per_level)
            block = f"{'down' if blocks == 'input_blocks' else 'up'}_blocks_{level}"
            return [_translate_unet_layer(block, position, rest.partition("_")[2])]
        return []

    @cached_property
    def _blocks_per_level(self) -> int:
        """How many of a UNet's original blocks make one of diffusers'."""
        ends = [match for name in self._names if (match := _UNET_LEVEL_END.fullmatch(name))]
        downsamplers = [int(match[1]) for match in ends if match[1]]
        resnets = [int(match[2]) + 1 for match in ends if match[2]]
        return min(downsamplers, default=0) or max(resnets, default=3)


def _translate_unet_layer(block: str, position: int, layer: str) -> str:
    if layer in _RESNET:
        return f"{block}_resnets_{position}_{_RESNET[layer]}"
    if layer in ("op", "conv"):
        return f"{block}_{'down' if layer == 'op' else 'up'}samplers_0_conv"
    return f"{block}_attentions_{position}_{layer}"
