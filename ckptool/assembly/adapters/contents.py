"""Reads what a PEFT adapter holds: the settings in its `adapter_config.json`, and its tensors, sorted by what they do.

A setting or a tensor whose effect on the weights ckptool does not compute is refused. Names here are those of the
model that PEFT wrapped.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ckptool.assembly.adapters.patterns import Pattern
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.side_files import SideFile
from ckptool.conventions import PEFT_PREFIX
from ckptool.errors import CorruptError, MissingError, UnsupportedError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.storage.expressions import Expressions

T = TypeVar("T")
_Rank = Annotated[int, Meta(ge=1, le=2**31)]
_Row = Annotated[int, Meta(ge=0, le=2**62)]

_IGNORED_SETTINGS = frozenset(
    """
    astra_config auto_mapping base_model_name_or_path bias corda_config eva_config inference_mode loftq_config
    lora_dropout lora_ga_config megatron_core merge_weights modules_to_tie peft_type qalora_group_size revision
    runtime_config target_modules_to_tie
    """.split()  # noqa: SIM905
)
"""Those that concern only training, or take effect only through another setting or through the saved tensors."""
_REFUSED_SETTINGS = {
    "alora_invocation_tokens": "an Activated LoRA (aLoRA) applies to some tokens only, so no weights can stand for it",
    "arrow_config": "Arrow routes between adapters, so no weights can stand for it",
    "kasa_config": "KaSA is not merged",
    "layer_replication": "it repeats layers of the base, and is not merged",
    "megatron_config": "Megatron's parallel layers are not merged",
    "monteclora_config": "MonteCLoRA is not merged",
    "use_bdlora": "block-diagonal LoRA is not merged",
    "use_qalora": "QALoRA is not merged",
    "velora_config": "VeLoRA is not merged",
}
_INITIALIZATIONS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_INITIALIZATIONS_THAT_CHANGE_THE_BASE = {
    "astra": "Astra",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
    "olora": "OLoRA",
    "pissa": "PiSSA",
}

_LORA_TENSOR = compile_lazily(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?", re.DOTALL
)
_TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_UNKNOWN_TENSOR = compile_lazily(r"(^|\.)lora_(A|B|E|embedding_[AB]|magnitude_vector)(\.|$)")
_WRAPPER = compile_lazily(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.|$)")
"""PEFT's wrappers put these into the names of the modules that they hold."""
_NAMED_TENSOR = compile_lazily(
    r"(.+\.(?:lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta))"
    r"\.(?!(?:weight|bias)$)([^.]+)(.*)",
    re.DOTALL,
)
"""In the state dict of a PEFT model, an adapter's tensors have its name in theirs, most often `default`."""


class _PeftFields(Struct, frozen=True):
    """The settings that decide the merged weights, with PEFT's names and defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    target_modules: frozenset[str] | str | None = None
    exclude_modules: frozenset[str] | str = frozenset()
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    target_parameters: frozenset[str] = frozenset()
    modules_to_save: list[str] = []
    trainable_token_indices: list[_Row] | dict[str, list[_Row]] = []
    ensure_weight_tying: bool = False
    task_type: str | None = None
    peft_version: str = "0"
    """PEFT has recorded its version since 0.18."""


class LoraConfig(_PeftFields, frozen=True, kw_only=True):
    """An adapter's settings, and what they say of each module."""

    expressions: Expressions
    ranks: Pattern[int]
    alphas: Pattern[float]

    @property
    def release(self) -> tuple[int, ...]:
        """The numbers of the PEFT version that saved the adapter."""
        return tuple(int(number) for number in re.findall(r"\d{1,9}", self.peft_version)[:3])

    @property
    def ties_saved_embedding(self) -> bool:
        """Whether the trained copies of an embedding and a head stay tied. PEFT knows them by two names only."""
        last_parts = {module.rpartition(".")[2] for module in self.modules_to_save}
        return self.ensure_weight_tying and not last_parts.isdisjoint(("embed_tokens", "lm_head"))

    def rank_of(self, target: str) -> int:
        """Return the rank of a targeted module or parameter."""
        return self.ranks.look_up(target)

    def scale_of(self, target: str) -> float:
        """Return the number by which the product of a target's two factors is multiplied."""
        alpha = self.alphas.look_up(target)
        rank = self.rank_of(target)
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank

    def targets_module(self, module: str) -> bool | None:
        """Return whether PEFT would adapt a module, or None if that depends on the model's classes."""
        is_saved_whole = any(f".{saved}." in f".{module}." for saved in self.modules_to_save)
        if is_saved_whole or self._matches(self.exclude_modules, module):
            return False
        if self.target_modules is None or self.target_modules == "all-linear":
            return None
        if not self._matches(self.target_modules, module):
            return False
        if isinstance(self.target_modules, str) or module in self.target_modules or self.layers_to_transform == []:
            return True
        return self._find_layer_number(module) in _as_list(self.layers_to_transform)

    def targets_parameter(self, name: str) -> bool:
        """Return whether `target_parameters` names a tensor."""
        return self._matches(self.target_parameters, name)

    def saves_module_of(self, name: str) -> bool:
        """Return whether a tensor lies within one of `modules_to_save`. PEFT matches any end of a module's name."""
        return any(f"{module}." in name for module in self.modules_to_save)

    def token_indices_of(self, module: str) -> list[int]:
        """Return the rows of an embedding that were trained."""
        if isinstance(self.trainable_token_indices, list):
            return self.trainable_token_indices
        return next((rows for end, rows in self.trainable_token_indices.items() if module.endswith(end)), [])

    def iter_expressions(self) -> Iterator[str]:
        """Yield the regular expressions that names are matched against, apart from those of the two patterns."""
        for setting in (self.target_modules, self.exclude_modules):
            if isinstance(setting, str):
                yield setting
        yield from self._layer_expressions

    @property
    def _layer_expressions(self) -> list[str]:
        if not self.layers_pattern:
            return [r".*?\.[^.]*\.(?P<layer>\d+)\."]
        return [rf"(?:^|.*?\.){pattern}\.(?P<layer>\d+)\." for pattern in _as_list(self.layers_pattern)]

    def _find_layer_number(self, module: str) -> int | None:
        for expression in self._layer_expressions:
            match = self.expressions.match(expression, module)
            if match and match["layer"]:
                return int(match["layer"])
        return None

    def _matches(self, setting: str | frozenset[str], name: str) -> bool:
        """Return whether `name` matches a regular expression, or ends in one of some dotted names."""
        if isinstance(setting, str):
            return self.expressions.fullmatch(setting, name) is not None
        parts = name.split(".")
        return any(".".join(parts[start:]) in setting for start in range(len(parts)))


class LoraLayer(Struct):
    """The tensors with which an adapter changes one weight."""

    module: str
    depth: int
    """Several `target_parameters` of one module wrap it one around another. The outermost has the depth 0."""
    a: Operand
    b: Operand
    is_embedding: bool
    bias: Operand | None
    magnitudes: Operand | None


class AdapterContents(Struct):
    """The tensors of an adapter by what they do. Each is in one of these fields."""

    layers: list[LoraLayer] = []
    saved: dict[str, Operand] = {}
    """Those that are loaded into the base's own tensors: trained biases, and embeddings that were saved whole."""
    copies: dict[str, Operand] = {}
    """Those of `modules_to_save`, which PEFT trains as copies that are tied to nothing."""
    token_rows: dict[str, Operand] = {}
    """The rows that `trainable_token_indices` names, by module."""


class PeftStateDict(Struct):
    """The tensors of a PEFT model's `state_dict()`, which holds both the base and the adapter."""

    prefix: str
    """What stands before PEFT's own prefix, such as a training checkpoint's `state_dict.`."""
    base: dict[str, str] = {}
    """The stored names of the base's tensors, by the names that they have without PEFT."""
    adapter: dict[str, str] = {}
    """Those of the adapter's tensors, by the names that its `save_pretrained` would give them."""
    adapter_names: set[str] = set()

    @classmethod
    def find(cls, catalog: Catalog) -> PeftStateDict | None:
        """Return None unless all the checkpoint's LoRA weights are in one state dict, together with their base."""
        names = [name for name in (*catalog.entries, *catalog.lost) if PEFT_PREFIX in name]
        names = [name for name in names if catalog.role_of(name) in ("weight", "buffer")]
        prefixes = {name.partition(PEFT_PREFIX)[0] for name in names if ".lora_" in name}
        if len(prefixes) != 1:
            return None
        found = cls(prefixes.pop())
        for stored_name in names:
            start, _, name = stored_name.partition(PEFT_PREFIX)
            if start == found.prefix and (match := _NAMED_TENSOR.fullmatch(name)):
                found.adapter[match[1] + match[3]] = stored_name
                found.adapter_names.add(match[2])
            elif start == found.prefix:
                found.base[_unwrap(name)] = stored_name
        modules = [match[1] for name in found.adapter if (match := _LORA_TENSOR.fullmatch(name))]
        return found if any(f"{_unwrap(module)}.weight" in found.base for module in modules) else None


def parse_config(side_file: SideFile) -> LoraConfig:
    """Return the settings in an adapter's config file, or raise if the adapter cannot be merged with them."""
    path = side_file.path
    if not side_file.exists:
        hint = "Name the folder that PEFT's `save_pretrained` wrote."
        raise MissingError("this file is missing, so the adapter's scale is not known", path=path, hint=hint)
    return parse_settings(side_file.content, path)


def parse_settings(stored: Mapping[str, Any], path: str) -> LoraConfig:
    """Return PEFT's settings, wherever they were stored, or raise if the adapter cannot be merged with them."""
    settings = {key: value for key, value in stored.items() if value is not None}
    _refuse_other_methods(settings, path)
    try:
        checked = msgspec.convert(settings, _PeftFields)
    except (msgspec.ValidationError, OverflowError) as error:
        raise CorruptError(f"a setting is not valid ({error})", path=path) from error
    expressions = Expressions(path)
    config = LoraConfig(
        **msgspec.structs.asdict(checked),
        expressions=expressions,
        ranks=Pattern(checked.rank_pattern, checked.r, expressions),
        alphas=Pattern(checked.alpha_pattern, checked.lora_alpha, expressions),
    )
    for expression in config.iter_expressions():
        config.expressions.require_valid(expression)
    if not all(math.isfinite(alpha) for alpha in (config.lora_alpha, *config.alpha_pattern.values())):
        raise CorruptError("a setting is not valid (an alpha is not finite)", path=path)
    _refuse_changed_base(config.init_lora_weights, path)
    return config


def _refuse_other_methods(settings: Mapping[str, Any], path: str) -> None:
    if "peft_type" not in settings:
        raise UnsupportedError("it has no peft_type, so it is not the config of a PEFT adapter", path=path)
    if settings["peft_type"] != "LORA":
        raise UnsupportedError(f"its peft_type is {settings['peft_type']}, and only LORA is merged", path=path)
    for key, value in settings.items():
        if value and key not in _IGNORED_SETTINGS and key not in _PeftFields.__struct_fields__:
            if key in _REFUSED_SETTINGS:
                raise UnsupportedError(f"it sets {key}: {_REFUSED_SETTINGS[key]}", path=path)
            cause = f"it sets {key}: ckptool does not know how that changes the weights"
            hint = "If it concerns only training, remove it in a copy of the adapter."
            raise UnsupportedError(cause, path=path, hint=hint)


def _refuse_changed_base(initialization: bool | str, path: str) -> None:
    if isinstance(initialization, bool) or initialization.lower() in _INITIALIZATIONS_THAT_KEEP_THE_BASE:
        return
    setting = f'its init_lora_weights is "{initialization}"'
    for prefix, method in _INITIALIZATIONS_THAT_CHANGE_THE_BASE.items():
        if initialization.lower().startswith(prefix):
            cause = f"{setting}: {method} changed the base before training, and the adapter fits only that changed base"
            hint = "If this is the changed base, set init_lora_weights to true in a copy of the adapter."
            raise UnsupportedError(cause, path=path, hint=hint)
    raise UnsupportedError(f"{setting}, and ckptool does not know whether that changed the base", path=path)


def _as_list(value: list[T] | T) -> list[T]:
    return value if isinstance(value, list) else [value]


def has_peft_factors(adapter: Catalog) -> bool:
    """Return whether an adapter has factors under PEFT's names, which diffusers uses too."""
    return any(_UNKNOWN_TENSOR.search(name) for name in adapter.entries)


def sort_tensors(adapter: Catalog, config: LoraConfig) -> AdapterContents:
    """Return the adapter's tensors by what they do, or raise if one of them does nothing that is known."""
    contents = AdapterContents()
    parts_by_module: dict[str, dict[str, Operand]] = {}
    for stored_name in adapter:
        tensor = Operand(stored_name, adapter.entries[stored_name])
        name = stored_name.removeprefix(PEFT_PREFIX)
        if match := _LORA_TENSOR.fullmatch(name):
            parts = parts_by_module.setdefault(match[1], {})
            if parts.setdefault(match[2], tensor) is not tensor:
                raise CorruptError(f'it repeats "{parts[match[2]].name}"', path=adapter.path, tensor=stored_name)
        elif name.endswith(_TOKEN_ROWS_SUFFIX):
            contents.token_rows[_unwrap(name.removesuffix(_TOKEN_ROWS_SUFFIX))] = tensor
        elif _UNKNOWN_TENSOR.search(name):
            raise UnsupportedError("PEFT saves no LoRA tensor under such a name", path=adapter.path, tensor=stored_name)
        elif ".modules_to_save." in name:  # PEFT saves some copies a second time, and loads the plain name.
            contents.copies.setdefault(_unwrap(name), tensor)
        elif config.saves_module_of(name) and ".original_module." not in name:
            contents.copies[_unwrap(name)] = tensor
        else:
            contents.saved[_unwrap(name)] = tensor
    contents.layers = [_make_layer(module, parts, config, adapter.path) for module, parts in parts_by_module.items()]
    if not contents.layers:
        raise UsageError("it holds no lora_A and lora_B tensors, so it is not a LoRA adapter", path=adapter.path)
    if config.trainable_token_indices and not contents.token_rows:
        raise CorruptError("its config sets trainable_token_indices, but their rows are missing", path=adapter.path)
    return contents


def _unwrap(name: str) -> str:
    return _WRAPPER.sub("", name)


def _make_layer(module: str, parts: dict[str, Operand], config: LoraConfig, path: str) -> LoraLayer:
    is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
    factors = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
    expected = set(factors)
    if config.use_dora:
        expected.add("lora_magnitude_vector")
    if config.lora_bias:
        expected.add("lora_B.bias")
    if missing := expected - parts.keys():
        raise CorruptError(f'the {min(missing)} of "{module}" is missing', path=path)
    if extra := parts.keys() - expected:
        raise CorruptError(
            "the adapter's config disagrees: it has no use for it", path=path, tensor=parts[min(extra)].name
        )
    return LoraLayer(
        module=_unwrap(module),
        depth=module.count(".base_layer"),
        a=parts[factors[0]],
        b=parts[factors[1]],
        is_embedding=is_embedding,
        bias=parts.get("lora_B.bias"),
        magnitudes=parts.get("lora_magnitude_vector"),
    )
