"""Finds the groups of stored tensors that each encode one weight. It goes by names and dtypes, and reads nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized import awq, comfyui, compressed_tensors, torchao
from ckptool.assembly.quantized.config import QuantizationConfig
from ckptool.assembly.quantized.registry import SCHEMES, is_unknown_method
from ckptool.assembly.quantized.scheme import Scheme, stored_name
from ckptool.errors import UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.tensors.dtypes import BYTE_CODES, CODE_DTYPES, FLOAT8

CODE_PARTS = sorted({part for scheme in SCHEMES for part in scheme.codes})
_OTHER_PARTS = sorted({part for scheme in SCHEMES for part in scheme.parts})
_DISTINCTIVE_PARTS = (
    "qweight",
    "qzeros",
    "bitmask",
    "SCB",
    "W_q",
    "comfy_quant",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight.absmax",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
)
"""Only quantized weights have parts of exactly these names, so one of them shows a group whose other parts are gone."""
_CODES_OF_ANY_DTYPE = (
    "weight.quant_map",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
    "nbits",
)
"""Beside one of these parts, the codes may be stored as floats."""
_SCALES_OF_CAST_CODES = ("weight_scale", "weight_scale_inv", "comfy_quant", "SCB")
"""Wide floats beside one of these parts may be codes that were cast, and never scaled."""
_WEIGHT_NAME = compile_lazily(r"(weight|kernel|embeddings?|proj|(^|[._/])w\d?)$")
_SCALED_ACTIVATIONS = ("act", "act_fn", "gelu_impl")
_LAYERS_AFTER_ACTIVATION = ("c_proj", "down_proj", "dense_4h_to_h", "fc_out", "fc2")
_OTHER_SCALE_WORDS = compile_lazily(r"input|output|act|logit|^(q|k|v|kv|prob)_|scaled_fp8")
"""A scale with one of these in its name is not that of a weight."""
_PART_OF_WEIGHT = compile_lazily(r"(?<![^.])weight(_\w*quant\w*)?\.$")
"""A scale may lie under the weight itself, or in a module such as ModelOpt's `weight_quantizer`."""
_ENDING_LENGTH = 3


class Group(Struct):
    """The names of the stored tensors that encode one weight. Some may be lost."""

    name: str
    """The name of the weight in the unquantized model."""
    stored_names: dict[str, str]
    """The name of the tensor that holds each part."""
    codes: str | None
    """The part that holds the codes, or None if they are absent."""
    is_cast: bool = False
    """Whether there are wide floats where the codes should be."""
    is_stray: bool = False
    """Whether it is a lone tensor, which only the model's settings show to be codes."""
    scheme: Scheme | None = None
    """Its scheme, if the weights' own file tells, whatever the settings beside it are."""
    error: UnsupportedError | None = None
    """Why its scheme cannot be told."""

    @property
    def codes_name(self) -> str:
        """The name of the tensor that holds the codes, or else of another part."""
        return self.stored_names[self.codes or next(iter(self.stored_names))]


def find_candidates(catalog: Catalog) -> list[Group]:
    """Return the tensors of `catalog` that are named like the parts of quantized weights, lost ones included."""
    if catalog.tables[0].format == "gguf":
        return _find_scaled_gguf_weights(catalog)
    if catalog.tables[0].format == "onnx":  # Its graph says which tensors belong together, and not their names.
        return []
    names = catalog.entries.keys() | catalog.lost.keys()
    torchao_groups = [
        Group(weight, stored_names, "qdata" if "qdata" in stored_names else None, scheme=torchao.SCHEME)
        for weight, stored_names in dict(torchao.iter_weights(catalog.entries, names)).items()
    ]
    taken = {name for group in torchao_groups for name in group.stored_names.values()}
    names -= taken
    parts = _list_possible_parts(names)
    other_scales = _find_other_scales(catalog)
    groups = []
    for weight in dict.fromkeys(_iter_possible_weights(catalog, parts)):
        if weight in taken:
            continue
        stored_names = {}
        for part in parts:
            is_possible = part.startswith("weight") or _has_leaf(weight, "weight")
            if is_possible and (name := stored_name(weight, part)) in names:
                stored_names[part] = name
        if stored_names == {"weight": weight}:  # No scheme knows these, so its codes are refused and not shown.
            stored_names |= other_scales.get(weight, {})
        if "qweight" in stored_names:
            stored_names |= _find_activation_divisor(weight, names)
        code_parts = [part for part in stored_names if part in CODE_PARTS]
        # Some libraries keep a `weight` of floats, or an empty one, beside their codes.
        group = Group(weight, stored_names, min(code_parts, key=lambda part: part == "weight", default=None))
        if stored_names and _has_parts_of_a_weight(group, catalog):
            group.is_cast = _holds_wide_floats(group, catalog) and not _has_codes_of_any_dtype(group)
            groups.append(group)
    # A scale of one byte looks like the codes of another weight, but it can only be in one group.
    scales = {name for group in groups for name in group.stored_names.values() if name != group.name}
    return sorted(torchao_groups, key=lambda group: group.name) + [
        group for group in groups if group.name not in scales
    ]


def find_groups(catalog: Catalog, candidates: list[Group], config: QuantizationConfig) -> list[Group]:
    """Return those of the `candidates` that are quantized weights. A plain model may use the same names."""
    candidates = _mark_comfyui_groups(catalog, candidates, config)
    if config.method is None:
        return [group for group in candidates if group.scheme or _is_quantized_without_settings(group, catalog)]
    if is_unknown_method(config.method):  # Its codes may have any name, so none can be said to be missing.
        return [group for group in candidates if group.codes]
    return [group for group in candidates if not group.is_cast or _should_hold_codes(group, catalog, config)]


def find_scheme(catalog: Catalog, group: Group, method: str | None) -> Scheme | None:
    """Return the scheme that knows all the parts of `group`, and applies under `method` or without any settings."""
    if group.scheme:
        return group.scheme
    codes = catalog.entries.get(group.stored_names[group.codes]) if group.codes else None
    for scheme in SCHEMES:
        if method is None:
            applies = codes is not None and codes.dtype in scheme.self_describing_dtypes
        else:
            applies = method in scheme.methods
        if applies and scheme.has_parts(group.stored_names):
            return scheme
    return None


def guess_method(catalog: Catalog, groups: list[Group]) -> str:
    """Return the name of the scheme of `groups` where no settings give it, or "unknown" if the tensors do not tell."""
    for group in groups:
        if scheme := find_scheme(catalog, group, None):
            return scheme.name
    return "unknown"


def find_stray_codes(catalog: Catalog, groups: list[Group], method: str | None) -> list[Group]:
    """Return a group for each tensor that is in none of `groups`, but looks like codes in a model that has settings."""
    if method in (None, "gguf", "torchao"):
        return []
    used = {name for group in groups for name in group.stored_names.values()}
    is_unknown = is_unknown_method(method)
    stray = []
    for name, entry in catalog.entries.items():
        if entry.dtype not in CODE_DTYPES or name in used or catalog.role_of(name) != "weight":
            continue
        is_named_so = name.endswith("weight") or (entry.dtype in BYTE_CODES and _WEIGHT_NAME.search(name))
        # An unknown method may give its codes any name and shape.
        if is_unknown or (len(entry.shape) > 1 and (is_named_so or entry.dtype in FLOAT8)):
            stray.append(Group(name, {"weight": name}, "weight", is_stray=True))
    return stray


def _mark_comfyui_groups(catalog: Catalog, groups: list[Group], config: QuantizationConfig) -> list[Group]:
    """Return `groups` with the scheme of those that ComfyUI's settings describe, and any such weight that is alone."""
    # ModelOpt writes ComfyUI's metadata too, but has its own layouts.
    is_modelopt = config.method == "modelopt" and "quantization_config" in config.metadata
    try:
        weights = (name for name in catalog.entries if name.endswith(".weight") and not is_modelopt)
        described = dict.fromkeys(name for name in weights if comfyui.is_in_metadata(name, config))
    except UnsupportedError as error:
        return [replace(group, error=error) for group in groups]
    grouped = {group.name for group in groups}
    alone = [name for name in described if name not in grouped and catalog.entries[name].dtype in CODE_DTYPES]
    groups = groups + [Group(name, {"weight": name}, "weight") for name in alone]
    return [
        replace(group, scheme=comfyui.SCHEME)
        if "comfy_quant" in group.stored_names or group.name in described
        else group
        for group in groups
    ]


def _find_other_scales(catalog: Catalog) -> dict[str, dict[str, str]]:
    """Return for each matrix of codes the wide floats in its module that are named as scales, by their parts."""
    scales_of_weight: dict[str, dict[str, str]] = {}
    for name, entry in catalog.entries.items():
        if "scale" in name and entry.dtype not in CODE_DTYPES and "scale" in (leaf := name.rpartition(".")[2]):
            module = _PART_OF_WEIGHT.sub("", name.removesuffix(leaf))
            part = name.removeprefix(module)
            codes = catalog.entries.get(f"{module}weight")
            if codes and codes.dtype in CODE_DTYPES and len(codes.shape) > 1 and not _OTHER_SCALE_WORDS.search(part):
                scales_of_weight.setdefault(f"{module}weight", {})[part] = name
    return scales_of_weight


def _find_activation_divisor(weight: str, names: Collection[str]) -> dict[str, str]:
    """Return the part by which AutoAWQ divides the inputs of a weight, if there is one."""
    block, dot, layer = weight.removesuffix(".weight").rpartition(".")
    if layer not in _LAYERS_AFTER_ACTIVATION:
        return {}
    for activation in _SCALED_ACTIVATIONS:
        if (name := f"{block}{dot}{activation}.scales") in names:
            return {awq.ACTIVATION_DIVISOR: name}
    return {}


def _find_scaled_gguf_weights(catalog: Catalog) -> list[Group]:
    """Return the weights that are NVFP4 or FP8, or were made from those. Others may have a learned `scale`."""
    names = catalog.entries.keys() | catalog.lost.keys()
    groups = []
    for name, entry in catalog.entries.items():
        scale = stored_name(name, "scale")
        if not name.endswith(".weight") or scale not in names:
            continue
        is_scaled = entry.dtype in ("nvfp4", "float8_e4m3fn") or stored_name(name, "input_scale") in names
        # llama-quantize keeps the scales. A learned one is a vector, and among experts only `ffn_down_exps` has one.
        is_single = scale in catalog.entries and catalog.entries[scale].shape == (1,) and len(entry.shape) == 2
        is_of_experts = "_exps." in name and scale.replace("ffn_down_exps", "ffn_up_exps") in names
        if is_scaled or is_single or is_of_experts:
            groups.append(Group(name, {"weight": name, "scale": scale}, "weight"))
    return groups


def _list_possible_parts(names: Collection[str]) -> list[str]:
    """Return the parts that end as one of `names` does. Looking for all of them beside each weight would be slow."""
    endings = {name[-_ENDING_LENGTH:] for name in names}
    possible = []
    for part in CODE_PARTS + _OTHER_PARTS:
        # The part `weight` stands for a tensor of any name.
        if part == "weight" or len(part) < _ENDING_LENGTH or part[-_ENDING_LENGTH:] in endings:
            possible.append(part)
    return possible


def _iter_possible_weights(catalog: Catalog, parts: list[str]) -> Iterator[str]:
    """Yield the name of each weight that some tensor could be the codes of, or a distinctive part of."""
    possible_codes = [name for name, entry in catalog.entries.items() if entry.dtype in CODE_DTYPES]
    suffixes = [part.removeprefix("weight") for part in CODE_PARTS if part in parts and part.startswith("weight")]
    for name in (*possible_codes, *catalog.lost):
        suffix = max((suffix for suffix in suffixes if name.endswith(suffix)), key=len)
        yield name.removesuffix(suffix)
    # Marlin calls its codes `B`.
    distinctive_parts = tuple(part for part in (*_DISTINCTIVE_PARTS, "B") if part in parts)
    for name in (*catalog.entries, *catalog.lost):
        if name.endswith(distinctive_parts):
            yield from (name.removesuffix(part) + "weight" for part in distinctive_parts if _has_leaf(name, part))
        if name.endswith(("proj_scale", "proj_scale_inv")):  # These are the scales of stacked experts.
            yield name.rpartition("_scale")[0]


def _has_leaf(name: str, leaf: str) -> bool:
    return name == leaf or name.endswith(f".{leaf}")


def _has_parts_of_a_weight(group: Group, catalog: Catalog) -> bool:
    """Return whether there is more than a lone tensor, or one that only a quantized weight has."""
    parts = group.stored_names
    has_distinctive_part = any(_has_leaf(name, part) for part, name in parts.items() if part in _DISTINCTIVE_PARTS)
    if catalog.role_of(group.codes_name) in ("optimizer", "trainer"):
        return False
    if group.codes is None:
        return has_distinctive_part
    if _holds_wide_floats(group, catalog):
        return _has_codes_of_any_dtype(group) or any(part in parts for part in _SCALES_OF_CAST_CODES)
    if len(parts) > 1 or has_distinctive_part:
        return True
    # The codes of gpt-oss show by their shape alone.
    codes = catalog.entries.get(group.codes_name)
    return group.codes.endswith("blocks") and codes is not None and len(codes.shape) > 2 and codes.shape[-1] == 16


def _holds_wide_floats(group: Group, catalog: Catalog) -> bool:
    codes = catalog.entries.get(group.codes_name)
    return group.codes is not None and codes is not None and codes.dtype not in CODE_DTYPES


def _has_codes_of_any_dtype(group: Group) -> bool:
    is_sparse = group.codes == "compressed" and "bitmask" in group.stored_names
    return is_sparse or any(part in group.stored_names for part in _CODES_OF_ANY_DTYPE)


def _is_quantized_without_settings(group: Group, catalog: Catalog) -> bool:
    """Return whether the names and dtypes alone show that a group is a quantized weight."""
    parts = group.stored_names
    if any(part in _DISTINCTIVE_PARTS and part not in ("weight_scale", "bitmask") for part in parts):
        return True
    # A model may learn a `weight_scale`, and training with fake quantization saves one beside each weight.
    if group.codes is None or group.is_cast:
        return False
    codes = catalog.entries.get(group.codes_name)
    if codes is None or _has_codes_of_any_dtype(group):
        return codes is not None or "weight_scale" in parts
    if codes.dtype in FLOAT8:  # A model that was only cast to FP8 has its learned scales in FP8 too.
        return any(catalog.entries[name].dtype != codes.dtype for name in parts.values() if name in catalog.entries)
    has_scale = any("scale" in part for part in parts)
    is_weight = group.codes != "weight" or bool(_WEIGHT_NAME.search(group.name))
    return len(codes.shape) > 1 and is_weight and (has_scale or group.codes.endswith("blocks"))


def _should_hold_codes(group: Group, catalog: Catalog, config: QuantizationConfig) -> bool:
    """Return whether the settings promise codes beside the scale of a weight that is stored as wide floats."""
    if config.method in compressed_tensors.SCHEME.methods:
        return compressed_tensors.is_compressed(config.settings)
    return find_scheme(catalog, group, config.method) is not None
