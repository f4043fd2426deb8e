"""Finds the tensors of a base that are one parameter in the model, and the tied ones that its files leave out."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ckptool.conventions import is_embedding, is_head, is_head_tied, list_sections
from ckptool.tables.table import Entry

T5_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5", "pop2piano", "switch_transformers")
"""To these, `tie_word_embeddings` means that the decoder's output is scaled. A head that is stored is never tied."""
_MODEL_TYPES_THAT_SHARE = (
    *T5_MODEL_TYPES,
    *("bart", "mbart", "plbart", "marian", "m2m_100", "nllb-moe", "mvp", "led", "blenderbot", "blenderbot-small"),
    *("pegasus", "pegasus_x", "bigbird_pegasus"),
)
"""Their encoder and decoder have an embedding each, and both are tied to one called `shared`."""
_SHARING_MODULES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
_SHARED_EMBEDDING = re.compile(r"(.*?)(shared|(en|de)coder\.embed_tokens)\.weight")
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
"""These encoder-decoders tie nothing but the decoder's embedding and the head."""
_GENERATING_ARCHITECTURE = re.compile(r"For(CausalLM|MaskedLM|ConditionalGeneration)|LMHeadModel|MTModel")
_PREDICTION_BIAS = re.compile(r"((.*\.)?(predictions|lm_head|mlm_score))(\.decoder)?\.bias")


class Ties:
    """The ties of one base."""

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
            if are_stored_ones_tied if name in self._entries else has_module:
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
