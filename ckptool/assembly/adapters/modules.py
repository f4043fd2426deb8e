"""Merges the adapters of kohya, LyCORIS, diffusers, ComfyUI and mlx-lm, module by module.

In these, the tensors of a module say what kind of update it has. Only its scale may stand elsewhere: in diffusers'
metadata, or in mlx-lm's config.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace

from ckptool.assembly.adapters import products
from ckptool.assembly.adapters.contents import LoraConfig, parse_settings
from ckptool.assembly.adapters.model import AdaptedModel, Place
from ckptool.assembly.adapters.namings import Link, Match, ModuleIndex, split_component
from ckptool.assembly.adapters.pieces import DenseUpdate, LowRankUpdate, Magnitudes, Update, make_factor_cache
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.dialects import KIND_OF_PART, split_name
from ckptool.assembly.families import find_family
from ckptool.assembly.side_files import SideFile
from ckptool.assembly.views import reshape, slice_axis, transpose, unstack
from ckptool.conventions import CONV1D_MODEL_TYPES, has_conv1d_name, is_embedding
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, UsageError, join_abridged
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_settings
from ckptool.storage.sources import MemorySource
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape

ScaleLookup: TypeAlias = Callable[[str, int], float]
"""A function that gives the scale of a module that has no alpha, from its name and the rank of its factors."""

METADATA_KEY = "lora_adapter_metadata"
_LYCORIS_EPSILON = 2.0**-23
_STACKED_EXPERTS = compile_lazily(r"(.+)\.switch_mlp\.(gate_proj|up_proj|down_proj)")
_MIXTRAL_MODULES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_KEYS_OF_BASE = ("ss_base_model_version", "modelspec.architecture")
_ORIGINAL_TRANSFORMER_BLOCK = compile_lazily(r"(joint|double|single)_blocks")
_MAX_NAMES_SHOWN = 8


class Module:
    """The tensors with which an adapter changes one module. It knows which of them have found a use."""

    def __init__(self, name: str, path: str, parts: dict[str, Operand]) -> None:
        self.name = name
        self.path = path
        self.parts = parts
        self._used: set[str] = set()

    def get(self, part: str) -> Operand | None:
        """Return the tensor of a part, if the module has it."""
        self._used.add(part)
        return self.parts.get(part)

    def require(self, part: str) -> Operand:
        """Return the tensor of a part, which has at least two axes and some values."""
        tensor = self.get(part)
        if tensor is None:
            raise CorruptError(f'the "{part}" factor of "{self.name}" is missing', path=self.path)
        if len(tensor.shape) < 2 or 0 in tensor.shape:
            raise self.shape_error()
        return tensor

    def has(self, *starts: str) -> bool:
        """Return whether the name of any of its parts begins with one of `starts`."""
        return any(part.startswith(starts) for part in self.parts)

    def require_all_used(self) -> None:
        """Raise if a tensor has found no use."""
        if unused := self.parts.keys() - self._used:
            cause = "the other tensors of its module leave no use for it"
            raise CorruptError(cause, path=self.path, tensor=self.parts[min(unused)].name)

    def describe_shapes(self) -> str:
        """Return the shape of each tensor, for a message."""
        return ", ".join(f"{part} {list(tensor.shape)}" for part, tensor in self.parts.items() if part != "alpha")

    def shape_error(self) -> CkptoolError:
        """Return the error for tensors that do not fit each other."""
        cause = f'the tensors of "{self.name}" do not fit each other: {self.describe_shapes()}'
        return CorruptError(cause, path=self.path)


def sort_modules(adapter: Catalog, base: Catalog) -> list[Module]:
    """Return the modules of an adapter for `base`, or raise if a tensor belongs to none."""
    parts_by_module: dict[str, dict[str, Operand]] = {}
    unknown = []
    for name in adapter:
        tensor = Operand(name, adapter.entries[name])
        if (split := split_name(name)) is None:
            unknown.append(f'"{name}"')
            continue
        module, part = split
        parts = parts_by_module.setdefault(module, {})
        if parts.setdefault(part, tensor) is not tensor:
            raise CorruptError(f'it repeats "{parts[part].name}"', path=adapter.path, tensor=name)
        kind = DTYPES[tensor.dtype].kind if tensor.dtype in DTYPES else None
        if kind != "float" and not (part == "alpha" and tensor.dtype.startswith(("int", "uint"))):
            raise UnsupportedError(f"an adapter of dtype {tensor.dtype} is not merged", path=adapter.path, tensor=name)
        if part == "alpha" and math.prod(tensor.shape) != 1:
            raise CorruptError(f"an alpha is one number, and not {list(tensor.shape)}", path=adapter.path, tensor=name)
    if not parts_by_module:
        cause = "none of its tensors is named as those of a LoRA, LoHa or LoKr in a layout that ckptool knows"
        raise UsageError(cause, path=adapter.path)
    if unknown:
        names = join_abridged(unknown, _MAX_NAMES_SHOWN)
        cause = f"no LoRA, LoHa or LoKr has such tensors, so they cannot be merged: {names}"
        hint = "To merge the others alone, export the adapter without these (`exclude=`)."
        raise UnsupportedError(cause + _describe_families(base, adapter), path=adapter.path, hint=hint)
    return [Module(name, adapter.path, parts) for name, parts in parts_by_module.items()]


# Scales


def read_mlx_scale(config: SideFile) -> ScaleLookup:
    """Return the one scale of an mlx-lm adapter. Unlike an alpha, it is not divided by the rank."""
    if not config.exists:
        hint = "Name the folder that mlx-lm wrote."
        raise MissingError("this file is missing, so the adapter's scale is not known", path=config.path, hint=hint)
    settings = config.content.get("lora_parameters")
    scale = settings.get("scale") if isinstance(settings, dict) else None
    if not isinstance(scale, int | float) or not abs(scale) < 2.0**127:
        raise CorruptError("a setting is not valid (lora_parameters has no finite scale)", path=config.path)
    return lambda _module, _rank: float(scale)


def read_diffusers_scales(adapter: Catalog) -> ScaleLookup:
    """Return the scales that PEFT's settings in the metadata give. A component without any has the scale 1."""
    text = str(adapter.tables[0].read_metadata().get(METADATA_KEY, "{}"))
    stored = read_settings(MemorySource(adapter.path, text.encode(errors="replace")), METADATA_KEY)
    settings_by_prefix: dict[str, dict[str, Any]] = {}
    for key, value in stored.items():
        prefix, _, setting = key.rpartition(".")
        settings_by_prefix.setdefault(prefix and f"{prefix}.", {"peft_type": "LORA"})[setting] = value
    configs = {prefix: parse_settings(settings, adapter.path) for prefix, settings in settings_by_prefix.items()}

    def find_config(module: str) -> tuple[LoraConfig | None, str]:
        for prefix in sorted(configs, reverse=True):
            if module.startswith(prefix):
                return configs[prefix], module.removeprefix(prefix)
        component, path = split_component(module)  # A converter has changed the prefix, and kept the metadata.
        return next((configs[prefix] for prefix in configs if split_component(prefix)[0] == component), None), path

    def look_up(module: str, rank: int) -> float:
        config, path = find_config(module)
        if config and config.rank_of(path) != rank:
            cause = f'its {METADATA_KEY} gives "{module}" the rank {config.rank_of(path)}, and its factors have {rank}'
            raise CorruptError(cause, path=adapter.path)
        return config.scale_of(path) if config else 1.0

    return look_up


# Merging


def merge_modules(model: AdaptedModel, adapter: Catalog, modules: Sequence[Module], scale_of: ScaleLookup) -> None:
    """Apply every module of an adapter to the model, or raise."""
    index = ModuleIndex(model, [module.name for module in modules])
    matched = [pair for module in modules for pair in _iter_matches(module, index)]
    if unmatched := [module.name for module, match in matched if match is None]:
        raise model.base.listing_error or _unmatched_error(model.base, adapter, unmatched, len(matched))
    merger = _Merger(model, adapter, modules, scale_of)
    for module, match in matched:
        if match and match.links:
            merger.merge(module, match)


def name_kinds(modules: Sequence[Module]) -> str:
    """Return the kinds of update that an adapter has, such as "LoRA and LoHa"."""
    kinds = {KIND_OF_PART[part] for module in modules for part in module.parts if part in KIND_OF_PART}
    if any(module.has("magnitudes", "dora_scale") for module in modules):
        kinds = {"DoRA" if kind == "LoRA" else f"weight-decomposed {kind}" for kind in kinds}
    return " and ".join(sorted(kinds)) or "whole-difference"


def _iter_matches(module: Module, index: ModuleIndex) -> Iterator[tuple[Module, Match | None]]:
    """Yield a module with what it changes. mlx-lm's stack of experts is a module for each of them, if the base's is."""
    match = index.find(module.name)
    stack = _STACKED_EXPERTS.fullmatch(module.name)
    if match is None and stack and module.has("lora_a") and len(module.require("lora_a").shape) == 3:
        downs, ups = module.require("lora_a"), module.require("lora_b")
        if downs.shape[0] != ups.shape[0]:
            raise module.shape_error()
        for layer in (stack[2], _MIXTRAL_MODULES[stack[2]]):
            names = [f"{stack[1]}.experts.{expert}.{layer}" for expert in range(downs.shape[0] + 1)]
            if index.find(names[0]) and not index.find(names.pop()):
                module.require_all_used()
                for name, down, up in zip(names, unstack(downs), unstack(ups), strict=True):
                    yield Module(name, module.path, {"down": down, "up": up}), index.find(name)
                return
    yield module, match


def _describe_families(base: Catalog, adapter: Catalog) -> str:
    """Return a sentence on what the adapter seems to be for, if its shapes or its metadata tell."""
    base_family, family = (
        find_family({name: entry.shape for name, entry in catalog.entries.items()}) for catalog in (base, adapter)
    )
    if family is None:
        metadata = adapter.tables[0].read_metadata()
        family = next((f'"{metadata[key]}"' for key in _KEYS_OF_BASE if metadata.get(key)), None)
    if family is None:
        return ""
    if family == base_family:
        return f". Both seem to be for {family}"
    return f". It seems to be for {family}" + (f", and the base is {base_family}" if base_family else "")


def _unmatched_error(base: Catalog, adapter: Catalog, unmatched: Sequence[str], count: int) -> CkptoolError:
    """Return the error for the modules of an adapter that the base lacks, with what can be told of the reason."""
    names = join_abridged([f'"{name}"' for name in unmatched], _MAX_NAMES_SHOWN)
    cause = f"the adapter does not fit: the base lacks {len(unmatched)} of its {count} modules: {names}"
    hint = "Check that this is the model on which the adapter was trained."
    if all(split_component(name)[0].startswith("text_") for name in unmatched) and len(unmatched) < count:
        hint = "Those are a text encoder's. Name the whole pipeline, or export the adapter without them (`exclude=`)."
    elif _has_original_naming(base) != _has_original_naming(adapter):
        hint += (
            " If it is, only one of the two has diffusers' names, which ckptool translates for Stable Diffusion 1, 2 "
            "and XL, Flux 1 and Wan alone. Take a copy of the model that is named as the adapter is."
        )
    return UsageError(cause + _describe_families(base, adapter), path=base.path, hint=hint)


def _has_original_naming(catalog: Catalog) -> bool:
    return any(map(_ORIGINAL_TRANSFORMER_BLOCK.search, catalog.entries))


class _Merger:
    """Makes the updates of one adapter's modules, and puts each in its place."""

    def __init__(self, model: AdaptedModel, adapter: Catalog, modules: Sequence[Module], scale_of: ScaleLookup) -> None:
        self._model = model
        self._adapter = adapter
        self._scale_of = scale_of
        self._cache = make_factor_cache()
        self._changed_by: dict[str, dict[range | None, str]] = {}
        """For each tensor of the base, the module that has changed it, or each that has changed some of its rows."""
        # diffusers' converter gives PEFT's magnitudes LyCORIS's name. They are always those of the outputs.
        dora_scales = [module.parts["dora_scale"] for module in modules if "dora_scale" in module.parts]
        self._has_peft_magnitudes = any(len(tensor.shape) == 1 for tensor in dora_scales)

    def merge(self, module: Module, match: Match) -> None:
        """Apply all the tensors of a module."""
        if module.has("lora_") and len(match.shape) == 3:
            self._merge_stack(module, match)
        elif module.has("down", "up", "mid", "lora_", "hada_", "lokr_"):
            update = self._make_update(module, match)
            magnitudes = self._find_magnitudes(module, match)
            for place, outputs in self._iter_links(module, match.links):
                own_update = update if outputs is None else update.take_outputs(outputs)
                self._model.add_update(place, own_update, magnitudes and _take_magnitudes(magnitudes, outputs))
            if bias := module.get("up_bias"):
                self._add_to_bias(module, match, bias, Update(scale=update.scale, alpha=update.alpha))
        if difference := module.get("diff"):
            if _squeeze(difference.shape) != _squeeze(match.shape):
                raise self._misfit_error(module, match)
            self._add(module, match.links, reshape(difference, match.shape), Update(scale=1))
        if difference := module.get("diff_b"):
            self._add_to_bias(module, match, difference, Update(scale=1))
        module.require_all_used()

    def _make_update(self, module: Module, match: Match) -> Update:
        if module.has("lokr_"):
            return self._make_lokr(module, match)
        if module.has("hada_"):
            halves = [self._read_lycoris_factors(module, f"hada_w{half}", f"hada_t{half}") for half in (1, 2)]
            for half in halves:
                self._require_fit(module, match, half.b.shape[0], half.a.shape[1:])
            matrix = products.hadamard(*map(products.multiply_out, halves))
            return DenseUpdate(matrix=matrix, **self._scale(module, halves[0].rank))
        if module.has("lora_"):
            up, down = self._orient_mlx_factors(module, match)
        else:
            up, down = module.require("up"), module.require("down")
        update = self._pair(module, up, down, module.get("mid"))
        self._require_fit(module, match, update.b.shape[0], update.a.shape[1:])
        return replace(update, **self._scale(module, update.rank))

    def _make_lokr(self, module: Module, match: Match) -> Update:
        matrices = []
        scaling: dict[str, Any] = {"scale": 1.0}  # With two whole matrices there is no rank, and alpha has no effect.
        module.get("alpha")
        for half in (1, 2):
            if f"lokr_w{half}" in module.parts:
                whole = module.require(f"lokr_w{half}")
                matrices.append(reshape(whole, (whole.shape[0], math.prod(whole.shape[1:]))))
            else:
                factors = self._read_lycoris_factors(module, f"lokr_w{half}", f"lokr_t{half}")
                matrices.append(products.multiply_out(factors))
                scaling = self._scale(module, factors.rank)
        matrix = products.kronecker(*matrices)
        self._require_fit(module, match, matrix.shape[0], matrix.shape[1:])
        return DenseUpdate(matrix=matrix, **scaling)

    def _read_lycoris_factors(self, module: Module, stem: str, core_part: str) -> LowRankUpdate:
        """Return the product of `stem_a` and `stem_b`. Beside a Tucker core, the first is stored transposed."""
        up, down, core = module.require(f"{stem}_a"), module.require(f"{stem}_b"), module.get(core_part)
        return self._pair(module, transpose(up) if core else up, down, core)

    def _orient_mlx_factors(self, module: Module, match: Match) -> tuple[Operand, Operand]:
        """Return B and A. mlx-lm's product is [inputs, outputs], which only an embedding is stored as."""
        name = match.links[0].place.name
        if self._model.model_config.get("model_type") in CONV1D_MODEL_TYPES and has_conv1d_name(module.name):
            cause = "mlx-lm transposes GPT-2's weights when it loads them, and such an adapter is not merged"
            raise UnsupportedError(cause, path=self._model.base.path, tensor=name)
        first, second = module.require("lora_a"), module.require("lora_b")
        return (first, second) if is_embedding(name) else (transpose(second), transpose(first))

    def _merge_stack(self, module: Module, match: Match) -> None:
        """Apply mlx-lm's factors for a stack of experts, which are not transposed."""
        downs, ups = module.require("lora_a"), module.require("lora_b")
        experts, outputs, inputs = match.shape
        rank = downs.shape[1]
        if (downs.shape, ups.shape) != ((experts, rank, inputs), (experts, outputs, rank)):
            raise self._misfit_error(module, match)
        pairs = zip(unstack(ups), unstack(downs), strict=True)
        updates = [replace(self._pair(module, up, down), **self._scale(module, rank)) for up, down in pairs]
        for place, _ in self._iter_links(module, match.links):
            self._model.add_to_stack(place, updates, [downs, ups])

    def _pair(self, module: Module, up: Operand, down: Operand, core: Operand | None = None) -> LowRankUpdate:
        """Return the product of two factors, with a Tucker core between them if there is one."""
        if core:
            if core.shape[1:2] != down.shape[:1] or len(_squeeze(down.shape)) > 2 or 0 in core.shape:
                raise module.shape_error()
            down = products.contract(core, down)
        if up.shape[1] != down.shape[0] or len(_squeeze(up.shape)) > 2:
            raise module.shape_error()
        return LowRankUpdate(a=down, b=up, scale=1, outputs=range(up.shape[0]), cache=self._cache)

    def _scale(self, module: Module, rank: int) -> dict[str, Any]:
        """Return the fields of an update that give its scale."""
        alpha = module.get("alpha")
        return {"scale": 1 / rank if alpha else self._scale_of(module.name, rank), "alpha": alpha}

    def _require_fit(self, module: Module, match: Match, outputs: int, inputs: Shape) -> None:
        """Raise unless an update has the weight's shape. Its kernel may be flattened, and one of size 1 left out."""
        wanted = match.shape[1:]
        fits_inputs = inputs == (math.prod(wanted),) or _squeeze(inputs) == _squeeze(wanted)
        if not wanted or outputs != match.shape[0] or not fits_inputs:
            raise self._misfit_error(module, match)

    def _find_magnitudes(self, module: Module, match: Match) -> Magnitudes | None:
        """Return DoRA's lengths. LyCORIS's have the weight's axes, and are those of its outputs or of its inputs."""
        lengths = module.get("magnitudes") or module.get("dora_scale")
        if lengths is None:
            return None
        is_lycoris = "magnitudes" not in module.parts and not self._has_peft_magnitudes
        are_of_columns = is_lycoris and lengths.shape[:1] != match.shape[:1]
        count = match.shape[1] if are_of_columns else match.shape[0]
        if math.prod(lengths.shape) != count or count not in lengths.shape:
            raise self._misfit_error(module, match)
        if are_of_columns and len(match.links) > 1:
            cause = "its DoRA spans weights that the base has apart. It needs a base in the model's original naming"
            raise UnsupportedError(cause, path=module.path, tensor=lengths.name)
        return Magnitudes(lengths, are_of_columns, _LYCORIS_EPSILON if is_lycoris else 0)

    def _add_to_bias(self, module: Module, match: Match, difference: Operand, scaling: Update) -> None:
        if difference.shape != match.shape[:1]:
            raise self._misfit_error(module, match)
        links = []
        for place, outputs in match.links:
            name = self._model.require(place.name.removesuffix("weight") + "bias")
            if name and self._model.entries[name].shape != self._model.entries[place.name].shape[:1]:
                raise self._model.misfit_error(name, "it takes this for a bias with a value for each row of the weight")
            if name:
                links.append(Link(Place(name, place.rows), outputs))
        self._add(module, links, difference, scaling)

    def _add(self, module: Module, links: Sequence[Link], difference: Operand, scaling: Update) -> None:
        for place, outputs in self._iter_links(module, links):
            own = difference if outputs is None else slice_axis(difference, 0, outputs.start, outputs.stop)
            self._model.add_difference(place, own, scaling)

    def _iter_links(self, module: Module, links: Sequence[Link]) -> Iterator[Link]:
        """Yield the links whose tensors can be read. Raise if one is of codes, or another module has changed it."""
        for link in links:
            name, rows = link.place.name, link.place.rows
            changed_by = self._changed_by.setdefault(name, {})
            for other_rows, other in changed_by.items():
                if other != module.name and (other_rows == rows or None in (other_rows, rows)):
                    cause = f'its "{other}" and "{module.name}" both mean the base\'s "{name}"'
                    raise UsageError(cause, path=module.path, hint="Export the adapter without one (`exclude=`).")
            changed_by[rows] = module.name
            if self._model.require(name):
                self._model.widen_float8(name)
                self._model.require_floats(name.removesuffix(".weight"))
                if self._model.holds_codes(name):
                    raise self._model.quantized_error(name)
                yield link

    def _misfit_error(self, module: Module, match: Match) -> CkptoolError:
        name = match.links[0].place.name
        if self._model.holds_codes(name) and not self._model.entries[name].dtype.startswith("float8"):
            return self._model.quantized_error(name)
        reason = f'its "{module.name}" has {module.describe_shapes()}, and the base\'s weight is {list(match.shape)}'
        return self._model.misfit_error(name, reason + _describe_families(self._model.base, self._adapter))


def _take_magnitudes(magnitudes: Magnitudes, outputs: range | None) -> Magnitudes:
    if outputs is None:
        return magnitudes
    lengths = magnitudes.lengths
    axis = lengths.shape.index(max(lengths.shape))
    return replace(magnitudes, lengths=slice_axis(lengths, axis, outputs.start, outputs.stop))


def _squeeze(shape: Shape) -> Shape:
    """Return a shape without the axes of size 1 at its end."""
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape
