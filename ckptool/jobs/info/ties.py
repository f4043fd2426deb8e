"""Finds the weights that a file stores twice, although transformers ties them into one parameter when it loads it."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckptool.conventions import is_embedding, is_head, is_head_tied
from ckptool.errors import CkptoolError
from ckptool.jobs.info.fields import Fields
from ckptool.reader.checkpoint import Checkpoint

_STACK_EMBEDDING = re.compile(r"(.*\.)?(?:en|de)coder\.embed_tokens\.weight")
"""The group is the start of the name of the `shared.weight` that an encoder and a decoder both use."""
_HEAD_BIAS = re.compile(r"(.*(?:predictions|lm_head)\.)decoder\.bias")
"""The heads of BERT and its kin keep their bias under this name, and again under the group's `bias`."""


def find_stored_ties(checkpoint: Checkpoint, weights: Collection[str], config: Fields) -> list[str]:
    """Return those `weights` that are named as tied to another, and are equal to it, as transformers requires."""
    embeddings = [] if is_head_tied(config.content) is False else [name for name in weights if is_embedding(name)]
    tied = []
    for name in weights:
        if match := _STACK_EMBEDDING.fullmatch(name):
            originals = [f"{match[1] or ''}shared.weight"]
        elif match := _HEAD_BIAS.fullmatch(name):
            originals = [f"{match[1]}bias"]
        elif is_head(name):
            originals = embeddings
        else:
            continue
        if any(original in weights and _have_equal_rows(checkpoint, name, original) for original in originals):
            tied.append(name)
    return tied


def _have_equal_rows(checkpoint: Checkpoint, name_a: str, name_b: str) -> bool:
    """Compare two tensors in a row from their middle, since the first and the last rows are often padding."""
    try:
        a = checkpoint[name_a]
        b = checkpoint[name_b]
        if a.shape != b.shape or not a.shape or not a.size:
            return False
        middle = a.shape[0] // 2
        return bool(a[middle].tobytes() == b[middle].tobytes())
    except CkptoolError:
        return False
