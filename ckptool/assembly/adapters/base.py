"""Works out which of a base's tensors an adapter's names mean, and which of those tensors are tied.

An adapter has the names of the model in memory. They differ from those in the base's files where transformers adds or
drops the model's prefix while loading, or renames modules. Tied tensors are one parameter in the model, and the files
may leave out all but one of them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from ckptool.conventions import is_embedding, is_head, is_head_tied, list_sections
from ckptool.errors import UsageError
from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry

_Substitutions = tuple[tuple[str, str], ...]

_SUBSTITUTIONS_OF_FAMILIES: tuple[_Substitutions, ...] = (
    (),
    # LLaVA, Gemma 3, PaliGemma and models like them.
    (
        (r"^model\.language_model\.", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
        (r"^model\.", ""),
    ),
    # Qwen2-VL.
    ((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual.")),
    # Mixtral.
    ((r"\.mlp\.", ".block_sparse_moe."),),
    # ViT.
    (
        (r"\blayers\.", "encoder.layer."),
        (r"\.q_proj\.", ".attention.query."),
        (r"\.k_proj\.", ".attention.key."),
        (r"\.v_proj\.", ".attention.value."),
        (r"\.o_proj\.", ".output.dense."),
        (r"\.mlp\.fc1\.", ".intermediate.dense."),
        (r"\.mlp\.fc2\.", ".output.dense."),
    ),
)
"""For each family of models, what turns the names that transformers 5 gives it into the names in its files."""

_OTHER_SPELLINGS: _Substitutions = (
    (r"LayerNorm\.weight$", "LayerNorm.gamma"),
    (r"LayerNorm\.bias$", "LayerNorm.beta"),
    (r"^lm_head\.", "embed_out."),  # GPT-NeoX
    (r"\.decoder\.bias$", ".bias"),  # BERT ties this bias to that of the head around it.
)
"""The spellings to try for a tensor that the base does not have."""

T5_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers")
"""To these, `tie_word_embeddings` means that the decoder's output is scaled. A head that is stored is never tied."""
_MODEL_TYPES_THAT_SHARE = (
    *T5_MODEL_TYPES,
    *("bart", "mbart", "plbart", "marian", "m2m_100", "nllb-moe", "mvp", "led", "blenderbot", "blenderbot-small"),
    *("pegasus", "pegasus_x", "bigbird_pegasus"),
)
"""Their encoder and decoder have an embedding each, and both are tied to one called `shared`."""
_SHARING_MODULES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
_SHARED_EMBEDDING = compile_lazily(r"(.*?)(shared|(en|de)coder\.embed_tokens)\.weight")
_HEAD_OF_MODEL_TYPE = {
    **dict.fromkeys(("whisper", "moonshine", "moonshine_streaming", "canary", "cohere_asr"), "proj_out"),
    **dict.fromkeys(("biogpt", "trocr"), "output_projection"),
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "git": "output",
    "kosmos-2": "text_model.lm_head",
    "rwkv": "head",
    "t5gemma": "lm_head.out_proj",
}
_MODEL_TYPES_WITH_ONE_TIE = (*_HEAD_OF_MODEL_TYPE, "speech_to_text")
"""The encoder-decoders that tie nothing but the decoder's embedding and the head."""
_GENERATING_ARCHITECTURE = compile_lazily(r"For(CausalLM|MaskedLM|ConditionalGeneration)|LMHeadModel|MTModel")
_PREDICTION_BIAS = compile_lazily(r"((.*\.)?(predictions|lm_head|mlm_score))(\.decoder)?\.bias")


class Renaming(Struct, frozen=True):
    """One way to turn an adapter's names into a base's."""

    substitutions: _Substitutions = ()
    dropped_prefix: str = ""
    added_prefix: str = ""

    def apply(self, name: str) -> str:
        """Return the base's name for a tensor, or for a module whose name ends in a dot."""
        for pattern, replacement in self.substitutions:
            name = re.sub(pattern, replacement, name)
        return self.added_prefix + name.removeprefix(self.dropped_prefix)


class BaseNames:
    """A base's names, in which an adapter's are looked up by the one renaming that finds most of its targets."""

    def __init__(self, names: Collection[str], targeted_modules: Sequence[str], path: str) -> None:
        self._names = names
        self._children: dict[str, dict[str, None]] = {}
        for name in names:
            parent = ""
            for part in name.split("."):
                self._children.setdefault(parent, {})[part] = None
                parent += f"{part}."
        self.renaming = self._choose_renaming([f"{module}." for module in targeted_modules], path)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, if the base has it."""
        for renamed in (self.renaming.apply(name), name):
            if renamed in self._names:
                return renamed
            for pattern, replacement in _OTHER_SPELLINGS:
                spelling = re.sub(pattern, replacement, renamed)
                if spelling in self._names:
                    return spelling
        return None

    def list_children(self, module: str) -> list[str]:
        """Return the last parts of the names of a module's own tensors and submodules. `module` is the adapter's."""
        return list(self._children.get(self.renaming.apply(f"{module}."), ()))

    def _choose_renaming(self, modules: Sequence[str], path: str) -> Renaming:
        best = Renaming()
        best_matches = self._match(best, modules)
        if len(best_matches) == len(modules):
            return best
        rival_matches = None
        for renaming in self._iter_renamings(max(modules, key=len)):
            matches = self._match(renaming, modules)
            if len(matches) > len(best_matches):
                best, best_matches, rival_matches = renaming, matches, None
            elif len(matches) == len(best_matches) and matches != best_matches and best != Renaming():
                rival_matches = matches
        if rival_matches:
            first = min(best_matches - rival_matches).removesuffix(".")
            second = min(rival_matches - best_matches).removesuffix(".")
            cause = f'the adapter does not fit: its names could mean either "{first}" or "{second}"'
            raise UsageError(cause, path=path)
        return best

    def _match(self, renaming: Renaming, modules: Sequence[str]) -> set[str]:
        renamed = {renaming.apply(module) for module in modules}
        return {module for module in renamed if module and module in self._children}

    def _iter_renamings(self, example: str) -> Iterator[Renaming]:
        for family in _SUBSTITUTIONS_OF_FAMILIES:
            yield Renaming(family)
            renamed = Renaming(family).apply(example)
            yield Renaming(family, dropped_prefix=renamed[: renamed.find(".") + 1])
            for module in self._children:
                if module.endswith(f".{renamed}"):
                    yield Renaming(family, added_prefix=module.removesuffix(renamed))


class Ties:
    """The tensors of a base that are one parameter in the model, and the tied ones that its files leave out."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        model_config: Mapping[str, Any],
        *,
        task_type: str | None,
        adapter_names: Iterable[str],
        is_complete: bool,
    ) -> None:
        """Unless the base `is_complete`, a tensor that it lacks may be lost, and is not taken for tied."""
        self._entries = entries
        self._config = model_config
        self._model_type = str(model_config.get("model_type"))
        self._is_complete = is_complete
        self._is_tied = is_head_tied(model_config)
        self.groups = _group_by_storage(entries)
        """The set of tied names for each tensor. Tied tensors share one set, and the others have one each."""
        self.absent: dict[str, str] = {}
        """For each tensor that is tied and not stored, the stored one that has its values."""
        self.embedding = self._find_embedding()
        self.input_embedding = self.embedding
        """The one of the embedding's names under which the model gives it out."""
        if self.embedding:
            self._tie_encoder_and_decoder(self.embedding)
            if self._is_tied is not False:  # Older configs tie them by default.
                self._tie_head(self.embedding, task_type, adapter_names)

    @property
    def are_all_known(self) -> bool:
        """Whether nothing else depends on `tie_word_embeddings`, which switches all of a model's ties."""
        known_types = (*_MODEL_TYPES_THAT_SHARE, *_MODEL_TYPES_WITH_ONE_TIE)
        return not self._config.get("is_encoder_decoder") or self._model_type in known_types

    def _find_embedding(self) -> str | None:
        names = [name for name, entry in self._entries.items() if is_embedding(name) and len(entry.shape) == 2]
        sections = [self._config, *list_sections(self._config)]
        vocabulary = next((section["vocab_size"] for section in sections if "vocab_size" in section), None)
        names = [name for name in names if self._entries[name].shape[0] == vocabulary] or names
        for module in ("shared", "decoder.embed_tokens", "model.embed_tokens"):
            names = [name for name in names if f".{name}".endswith(f".{module}.weight")] or names
        return names[0] if len(names) == 1 else None

    def _tie_encoder_and_decoder(self, embedding: str) -> None:
        match = _SHARED_EMBEDDING.fullmatch(embedding)
        is_sharing = self._model_type in _MODEL_TYPES_THAT_SHARE
        if not match or not is_sharing or self._config.get("share_encoder_decoder_embeddings") is False:
            return
        module = "encoder.embed_tokens" if self._model_type == "marian" else "shared"
        self.input_embedding = f"{match[1]}{module}.weight"
        are_stored_ones_tied = self._model_type in T5_MODEL_TYPES or self._is_tied is not False
        for module in _SHARING_MODULES:
            name = f"{match[1]}{module}.weight"
            parent = f"{match[1]}{module.rpartition('.')[0]}"
            has_module = any(stored.startswith(parent) for stored in self._entries)  # T5's encoder is saved alone too.
            is_tied = are_stored_ones_tied if name in self._entries else has_module
            if is_tied:
                self._tie(name, embedding)

    def _tie_head(self, embedding: str, task_type: str | None, adapter_names: Iterable[str]) -> None:
        shape = self._entries[embedding].shape
        stored = [name for name, entry in self._entries.items() if is_head(name) and entry.shape[:1] == shape[:1]]
        if stored:
            is_set = self._is_tied and self._model_type not in T5_MODEL_TYPES
            head = stored[0] if is_set or stored[0] in self.groups[embedding] else None
        else:
            named = (name for name in adapter_names if is_head(name) and name not in self._entries)
            head = self._name_head_by_bias(shape[0]) or next(named, None) or self._name_head_by_config(task_type)
            if head == "lm_head.weight" and embedding.startswith("language_model.model."):  # LLaVA's files and kin.
                head = f"language_model.{head}"
        if head and self._tie(head, embedding):
            # BERT's head has its bias twice, of which files often have only the one that it does not use.
            outer, inner = (f"{head.removesuffix('decoder.weight')}{name}" for name in ("bias", "decoder.bias"))
            if head.endswith(".decoder.weight") and outer in self._entries:
                self._tie(inner, outer)

    def _name_head_by_bias(self, vocabulary: int) -> str | None:
        """Return the name of a masked language model's head, whose bias is stored although its weight is not."""
        for name, entry in self._entries.items():
            if entry.shape != (vocabulary,) or not name.endswith(".bias"):
                continue
            match = _PREDICTION_BIAS.fullmatch(name)
            if match and any(other.startswith(f"{match[1]}.") and other.endswith("weight") for other in self._entries):
                return f"{match[1]}.decoder.weight"
            if is_head(weight := f"{name.removesuffix('bias')}weight"):
                return weight
        return None

    def _name_head_by_config(self, task_type: str | None) -> str | None:
        if task_type is None:
            has_head = bool(_GENERATING_ARCHITECTURE.search(str(self._config.get("architectures"))))
        else:
            has_head = task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
        return f"{_HEAD_OF_MODEL_TYPE.get(self._model_type, 'lm_head')}.weight" if has_head else None

    def _tie(self, name: str, stored: str) -> bool:
        """Put a tensor into the set of a stored one, and return whether it can be the same parameter."""
        if name not in self._entries:
            if not self._is_complete:
                return False
            self.absent[name] = stored
        elif self._entries[name].shape != self._entries[stored].shape:
            return False
        for tied_name in list(self.groups.get(name, [name])):
            self.groups[tied_name] = self.groups[stored]
            self.groups[stored].add(tied_name)
        return True


def _group_by_storage(entries: Mapping[str, Entry]) -> dict[str, set[str]]:
    groups: dict[str, set[str]] = {}
    groups_by_place: dict[Hashable, set[str]] = {}
    for name, entry in entries.items():
        groups[name] = set()
        if entry.storage is not None and entry.pieces:
            piece = entry.pieces[0]
            place = (entry.storage, entry.shape, piece.file, piece.position, tuple(piece.axes))
            groups[name] = groups_by_place.setdefault(place, groups[name])
        groups[name].add(name)
    return groups
