"""Finds the settings in the base's `config.json` that no longer hold once an adapter is merged."""

import re

from ckptool.assembly.adapters.model import AdaptedModel
from ckptool.assembly.adapters.ties import T5_MODEL_TYPES
from ckptool.conventions import TIE_KEY, is_embedding, is_head_tied

_CLASSIFIER = re.compile(r"(classifier|score)(\.out_proj)?\.weight")


def list_config_changes(model: AdaptedModel) -> dict[str, int]:
    """Return the new value of each such setting, under the key that transformers has for it."""
    changes: dict[str, int] = _list_changes_of_ties(model) if model.is_untied else {}
    for name, entry in model.entries.items():
        before = model.base.entries.get(name)
        if len(entry.shape) != 2 or (before and before.shape == entry.shape):
            continue
        if before and is_embedding(name):
            changes["vocab_size"] = entry.shape[0]
            if model.model_config.get("decoder_vocab_size") == before.shape[0]:  # Marian's head has this many rows.
                changes["decoder_vocab_size"] = entry.shape[0]
        elif _CLASSIFIER.fullmatch(name):
            changes["num_labels"] = entry.shape[0]
    return changes


def _list_changes_of_ties(model: AdaptedModel) -> dict[str, int]:
    """Return the settings that untie the embedding, and change nothing else that the model computes."""
    config = model.model_config
    if config.get("model_type") not in T5_MODEL_TYPES:
        return {TIE_KEY: False}
    if config.get("model_type") == "switch_transformers":
        return {}  # Its only switch for the scaling is the tie, which transformers skips for tensors that differ.
    is_scaled = config.get("scale_decoder_outputs", is_head_tied(config) is not False)
    # Without this key, `"tie_word_embeddings": false` would switch the scaling off. mT5 never scales.
    return {TIE_KEY: False} | ({} if config["model_type"] == "mt5" else {"scale_decoder_outputs": is_scaled})
