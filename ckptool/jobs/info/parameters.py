"""Counts a model's parameters: its weights at their real size, without ties and without copies of the model.

Tied weights share their storage, or are stored twice although transformers loads them as one parameter.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from math import prod
from typing import TypeAlias

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import as_values
from ckptool.conventions import is_embedding, is_head, is_head_tied
from ckptool.errors import CkptoolError, skipping_bad_input
from ckptool.jobs.info.results import Fields
from ckptool.jobs.model_copies import count_elements, find_model_copies
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint
from ckptool.tables.pieces import get_subclass
from ckptool.tables.table import Entry
from ckptool.text import format_count

_Weights: TypeAlias = dict[str, Entry]

_CLASS_WITHOUT_POOLER = compile_lazily(
    r"(Bert|(XLM)?Roberta|Camembert)For(MaskedLM|TokenClassification|QuestionAnswering)"
)
_PRETRAINING_HEAD = compile_lazily(r"(^|\.)(pooler\.dense|cls\.seq_relationship)\.")

_STACK_EMBEDDING = compile_lazily(r"(.*\.)?(?:en|de)coder\.embed_tokens\.weight")
"""The group is the start of the name of the `shared.weight` that an encoder and a decoder both use."""
_HEAD_BIAS = compile_lazily(r"(.*(?:predictions|lm_head)\.)decoder\.bias")
"""The heads of BERT and its kin keep their bias under this name, and again under the group's `bias`."""
_ADAPTER_FACTOR = compile_lazily(r"(.+?)[._](?:lora[._]?(?:down|up|[AB]\b)|hada_w|lokr_w|oft_|[ab][12]\.weight$)")
"""A factor of a LoRA, or of its kin in LyCORIS. The group is the adapted module."""
_ADAPTER_ALPHA = compile_lazily(r"(.+?)(?:[._]lora)?[._](?:network_)?alpha")
_QUANTIZED_COPY = compile_lazily(r"(.+?)(?:_[Tt]ransposed|_quantized|(?:_DQ)?_Q\d|(?<=\.bias)#?\d+)+")
"""The bias of a layer that runs twice is numbered, since each input gives it another scale."""


def count_parameters(checkpoint: Checkpoint, config: Fields) -> tuple[int | None, list[str]]:
    """Return the count, and a sentence for each thing that it leaves out. A count that would be too low is None."""
    catalog = as_values(checkpoint.catalog())
    weights = _list_weights(catalog)
    if checkpoint.listing_error or any(checkpoint.role_of(name) == "weight" for name in checkpoint.lost):
        return None, ["The parameters are not counted, since damage hides the size of some weights."]
    if cause := _find_undecoded(catalog, weights):
        cause.hint = None  # It would be about reading the values.
        return None, [f"The parameters are not counted: {cause}"]
    if not weights:
        return None, []

    notes = []
    if alphas := _find_adapter_alphas(weights):
        notes.append(f"An adapter's alpha is a setting, so the count leaves out {format_count(len(alphas), 'tensor')}.")
        weights = _without(weights, alphas)
    tied = _find_shared(weights)
    if catalog.quantization == "onnx":
        tied += _find_quantized_copies(_without(weights, tied))
    distinct = _without(weights, tied)
    for label, copy in find_model_copies(distinct).items():
        notes.append(f"{label} is a copy of the model, so its {count_elements(copy):,} values are not counted.")
        distinct = _without(distinct, copy)
    tied += _find_stored_ties(checkpoint, distinct, config)
    if len(tied) == 1:
        notes.append(f"{tied[0]} is tied to another weight, and counts once with it.")
    elif tied:
        notes.append(f"{tied[0]} and {len(tied) - 1:,} more are tied to other weights, and count once with them.")
    count = count_elements(_without(distinct, tied))
    return count, notes + _note_unused_heads(distinct, count, config)


def _note_unused_heads(weights: _Weights, count: int, config: Fields) -> list[str]:
    """Return a sentence if the class that `config` names drops heads which BERT's pretraining left in the file."""
    classes = config.get_names("architectures")
    if not classes or not _CLASS_WITHOUT_POOLER.fullmatch(classes[0]):
        return []
    unused = count_elements({name: entry for name, entry in weights.items() if _PRETRAINING_HEAD.search(name)})
    if not unused:
        return []
    return [f"{classes[0]} loads {count - unused:,} of the parameters. It has no pooler or next-sentence head."]


def _find_undecoded(catalog: Catalog, weights: _Weights) -> CkptoolError | None:
    """Return the error of a quantized weight whose size may not be the listed one, if there is such a weight."""
    if not catalog.quantization:
        return None
    errors = [error for name, error in catalog.lost.items() if catalog.role_of(name) == "weight"]
    errors += [entry.error for entry in weights.values() if entry.error and not get_subclass(entry)]
    return errors[0].for_tensor(errors[0].tensor) if errors else None


def _list_weights(catalog: Catalog) -> _Weights:
    """Return the weights, without the inner tensors that a subclass of torch's tensor lists under its own name."""
    weights = {name: entry for name, entry in catalog.entries.items() if name not in catalog.other_roles}
    subclasses = {name for name, entry in weights.items() if entry.error}
    if not subclasses:
        return weights
    inner = []
    for name in weights:
        parent = name.rpartition(".")[0]
        while parent and parent not in subclasses:
            parent = parent.rpartition(".")[0]
        if parent:
            inner.append(name)
    return _without(weights, inner)


def _find_adapter_alphas(weights: _Weights) -> list[str]:
    """Return the single numbers that scale an adapter's modules. Any other `alpha`, such as ReZero's, is learned."""
    scalars = [name for name, entry in weights.items() if name.endswith("alpha") and prod(entry.shape) == 1]
    if not scalars:
        return []
    modules = {match[1] for name in weights if (match := _ADAPTER_FACTOR.match(name))}
    return [name for name in scalars if (match := _ADAPTER_ALPHA.fullmatch(name)) and match[1] in modules]


def _find_shared(weights: _Weights) -> list[str]:
    """Return the weights whose values an earlier one has too. Different parts of one flat buffer are not tied."""
    seen: set[Hashable] = set()
    shared = []
    for name, entry in weights.items():
        if entry.storage is not None:
            place = (entry.storage, prod(entry.shape), entry.pieces[0].position if entry.pieces else None)
            if place in seen:
                shared.append(name)
            seen.add(place)
    return shared


def _find_quantized_copies(weights: _Weights) -> list[str]:
    """Return the weights that a quantizer has stored a second time, since two nodes need them in different forms."""
    copies = []
    for name, entry in weights.items():
        match = _QUANTIZED_COPY.fullmatch(name)
        if match and match[1] in weights and sorted(weights[match[1]].shape) == sorted(entry.shape):
            copies.append(name)
    return copies


def _without(weights: _Weights, names: Iterable[str]) -> _Weights:
    left_out = set(names)
    return {name: entry for name, entry in weights.items() if name not in left_out} if left_out else weights


def _find_stored_ties(checkpoint: Checkpoint, weights: Collection[str], config: Fields) -> list[str]:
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
    with skipping_bad_input():
        a = checkpoint[name_a]
        b = checkpoint[name_b]
        if a.shape != b.shape or not a.shape or not a.size:
            return False
        middle = a.shape[0] // 2
        return bool(a[middle].tobytes() == b[middle].tobytes())
    return False
