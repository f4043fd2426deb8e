"""Finds what a wrapper has added to a model's names, which makes `from_pretrained` take none of them for its own.

The hard part is that a model has a prefix of its own, such as `model.` or `bert.`, which may be there or not.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from ckptool.conventions import (
    MODULE_WRAPPERS,
    PEFT_PREFIX,
    STATE_DICT_KEYS,
    TORCH_WRAPPERS,
    is_embedding,
    is_head,
    strip_wrappers,
)
from ckptool.errors import join_abridged
from ckptool.jobs.fit.misfit import LAYER_NAME, Config, Misfit, Shapes
from ckptool.patterns import compile_lazily

_PEFT_TENSOR = compile_lazily(r"\.(lora_\w+|ia3_l|modules_to_save)\.")
_SURE_WRAPPERS = frozenset((*MODULE_WRAPPERS, *STATE_DICT_KEYS))

_EMBEDDING_ROOTS = ("embed_tokens", "embeddings", "word_embeddings", "wte", "embed_in", "shared")
_BODY_ROOTS = (*_EMBEDDING_ROOTS, "layers", "layer", "h", "blocks", "block", "encoder", "decoder")
"""The modules of a base model that hold its embedding and its layers."""
_PART_ROOTS = compile_lazily(
    r"(text|language|vision|image|audio|speech)_model|\w+_(tower|encoder|decoder|transformer|backbone)|visual|vlm"
)
"""The modules of a composite model."""
_COMMON_BASES = ("model", "transformer")
_BORROWED_BASES = ("bert", "roberta", "deberta", "vit", "wav2vec2", "gpt_neox")
"""Most models keep their base under one of the common names or their own, but some under that of their ancestor."""
_BASES_OF_TYPE = {
    **{name: (name,) for name in (*_BORROWED_BASES, "albert", "distilbert", "electra", "mpnet")},
    **dict.fromkeys(("camembert", "xlm-roberta"), ("roberta",)),
    **dict.fromkeys(("gpt2", "t5", "mt5"), ("transformer",)),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3"), _COMMON_BASES),
    "deberta-v2": ("deberta",),
    "modernbert": ("model",),
}
"""For the types that people wrap most, this shows even a likely name such as `model.` or `encoder.` to be foreign."""
_LIBRARY_OF_EMBEDDING = {"tok_embeddings.weight": "Meta's and Mistral's code", "token_embd.weight": "GGUF"}
_MAX_PREFIX_PARTS = 8
_MAX_MODELS = 8


def unwrap(shapes: Shapes, config: Config) -> tuple[list[Misfit], Shapes]:
    """Return the misfits that wrappers have caused, and the model's tensors under their own names."""
    misfits = []
    all_names = "\n".join(shapes)
    for wrapper in TORCH_WRAPPERS:
        if f"{wrapper}." in all_names:
            cause = f'the names have "{wrapper}." in them, which the model does not know'
            misfits.append(Misfit("prefix", None, cause, "Drop it from the names.", [rf"{wrapper}\.="]))
            shapes = {name.replace(f"{wrapper}.", ""): shape for name, shape in shapes.items()}

    if misfit := _find_other_librarys_names(shapes, config):
        return [*misfits, misfit], {}
    prefixes = _find_prefixes(shapes, config)
    if len(prefixes) > 1:
        listed = join_abridged([f'"{prefix}"' for prefix in prefixes])
        cause = f"it holds several models, under {listed}, and none has the names that the config's model knows"
        return [*misfits, Misfit("prefix", None, cause, "Export one of them, and exclude the others.")], {}
    [prefix] = prefixes
    renames = [f"^{re.escape(prefix)}="] if prefix else []
    has_base_layers = ".base_layer." in all_names
    if prefix.endswith(PEFT_PREFIX) or (has_base_layers and not config.has_custom_code):
        misfits.append(_explain_peft(shapes, [*renames, r"\.base_layer\.=."] if has_base_layers else renames))
        shapes = {_drop_peft_parts(name): shape for name, shape in shapes.items() if not _PEFT_TENSOR.search(name)}
    elif prefix:
        cause = f'the names begin with "{prefix}", which the model does not know'
        misfits.append(Misfit("prefix", None, cause, "Drop the prefix.", renames))
    if prefix:
        shapes = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
    return misfits, shapes


def list_sure_renames(names: Collection[str]) -> list[str]:
    """Return the rule that frees a model of transformers from a module that holds all of it, whatever its config."""
    root = next(iter(names), "").partition(".")[0]
    bases = _list_roots([name for name in names if is_embedding(name) or LAYER_NAME.match(name)], f"{root}.")
    is_wrapper = len(bases) == 1 and bases <= {*_COMMON_BASES, *_BORROWED_BASES} and any(map(is_embedding, names))
    return [rf"^{re.escape(root)}\.="] if is_wrapper and all(name.startswith(f"{root}.") for name in names) else []


def _explain_peft(names: Collection[str], renames: list[str]) -> Misfit:
    """Return the misfit of a PEFT model's state dict. Renaming mends it only if that loses nothing that was trained."""
    if any(_PEFT_TENSOR.search(name) for name in names):
        cause = "it is the state dict of a PEFT model, whose adapter is not merged into the weights"
        hint = "Put a LoRA's adapter_config.json beside it and export it, or save what merge_and_unload() returns."
        return Misfit("peft", None, cause, hint)
    return Misfit("peft", None, "the names are those of a PEFT model", "Drop what PEFT has added to them.", renames)


def _drop_peft_parts(name: str) -> str:
    return name.replace(".base_layer.", ".").replace(".original_module.", ".")


def _find_other_librarys_names(names: Collection[str], config: Config) -> Misfit | None:
    if config.model_type in _BASES_OF_TYPE and config.find_sizes("hidden_size") and not config.has_custom_code:
        for embedding, library in _LIBRARY_OF_EMBEDDING.items():
            if embedding in names and not any(name.endswith("embed_tokens.weight") for name in names):
                cause = f"the tensors are named as in {library}, and not as in transformers"
                return Misfit("missing", None, cause, "Convert the model with transformers, which also reorders rows.")
    return None


def _find_prefixes(names: Collection[str], config: Config) -> list[str]:
    """Return the foreign prefix of the embeddings and layers, or "", or one for each of several wrapped models.

    Only a known wrapper needs no model under it.
    """
    core = {match[1] + ".0" for name in names if (match := LAYER_NAME.match(name))}
    core |= {name for name in names if is_embedding(name) or "embeddings." in name}
    # Made-up names could be anything's. A real model has a size in its config, and a norm or an embedding.
    is_real = any(map(is_embedding, core)) or any(map(is_head, names))
    if not is_real and config.find_sizes("hidden_sizes?|d_model"):
        is_real = any(re.search(r"(?i)norm|embed|\b(ln|bn)", name) for name in names)
    prefix = ""
    for _ in range(_MAX_PREFIX_PARTS):
        roots = _list_roots(core, prefix)
        if len(roots) > 1 and (models := _list_wrapped_models(prefix, core, names, config)):
            if len(models) > 1:
                return models
            [prefix] = models
            continue
        if len(roots) != 1:
            break
        [root] = roots
        if root == "base_model" and _list_roots(names, f"{prefix}base_model.") == {"model"}:
            prefix += PEFT_PREFIX
        elif root in _SURE_WRAPPERS or (is_real and _is_foreign(root, prefix, core, names, config)):
            prefix += f"{root}."
        else:
            break
    if any(is_body(root, config) or root.endswith(("backbone", "_model")) for root in _list_roots(core, prefix)):
        return [prefix]
    sure_prefixes = {name.removesuffix(strip_wrappers(name, _SURE_WRAPPERS)) for name in names if config.architecture}
    return list(sure_prefixes) if len(sure_prefixes) == 1 else [""]


def _list_wrapped_models(prefix: str, core: Collection[str], names: Collection[str], config: Config) -> list[str]:
    """Return the prefix of each module under `prefix` that is a whole model, unless the config's lies beside."""
    embeddings = [name for name in core if is_embedding(name)]
    roots = _list_roots(embeddings or core, prefix)
    if config.is_composite or len(roots) > _MAX_MODELS:
        return []
    models = []
    for root in sorted(roots):
        start = f"{prefix}{root}."
        own_names = {name for name in names if name.startswith(start)}
        is_whole = _holds_base(start, core, config) or (embeddings and config.model_type in _BASES_OF_TYPE)
        has_layers = any(map(LAYER_NAME.match, own_names))
        if not (is_whole and has_layers and _is_foreign(root, prefix, core, own_names, config)):
            return []
        models.append(start)
    return models


def _list_roots(names: Collection[str], prefix: str) -> set[str]:
    """Return the modules right under `prefix`."""
    rests = (name[len(prefix) :].partition(".") for name in names if name.startswith(prefix))
    return {root for root, dot, _ in rests if dot}


def _is_foreign(root: str, prefix: str, core: Collection[str], names: Collection[str], config: Config) -> bool:
    """Return whether `root`, which holds all the embeddings and layers under `prefix`, is no module of the model."""
    if config.has_custom_code or isinstance(config.content.get(root, config.content.get(f"{root}_config")), dict):
        return False
    inner_prefix = f"{prefix}{root}."
    inner_roots = _list_roots(core, inner_prefix)
    if bases := _BASES_OF_TYPE.get(config.model_type):
        if not inner_roots.isdisjoint(bases):
            return True
        return root not in bases and (root not in _BODY_ROOTS or _holds_encoder(inner_roots))
    if _is_named_for_type(root, config):
        return False
    if config.is_composite and root in ("model", "language_model"):  # A part may be a whole model with its own base.
        return root in inner_roots and f"{inner_prefix}lm_head.weight" in names
    if _holds_base(inner_prefix, core, config) or (root in _BODY_ROOTS and _holds_encoder(inner_roots)):
        return True
    beside = (name for name in names if name.startswith(prefix) and not name.startswith(inner_prefix))
    if any(name.endswith(".weight") for name in beside) and sum(is_body(each, config) for each in inner_roots) < 2:
        return False  # It may be one module among the model's others.
    if inner_roots == {"encoder"} and _list_roots(core, f"{inner_prefix}encoder.").isdisjoint(_BODY_ROOTS):
        return False  # The model itself wraps another, as DPR's reader does.
    return not is_body(root, config)


def _holds_base(prefix: str, core: Collection[str], config: Config) -> bool:
    """Return whether all the embeddings and layers under `prefix` are in a base model, which belongs at the top."""
    roots = _list_roots(core, prefix)
    bases = (*_COMMON_BASES, "backbone") if config.architecture.endswith("ForCausalLM") else _COMMON_BASES
    return len(roots) == 1 and all(root in bases or _is_named_for_type(root, config) for root in roots)


def _holds_encoder(roots: Collection[str]) -> bool:
    """Return whether the modules are an encoder and more, and so a whole model and not its encoder."""
    return "encoder" in roots and len(roots) > 1


def is_body(root: str, config: Config) -> bool:
    """Return whether the model may keep its embedding, its layers, its base or one of its parts under this name."""
    if root == "backbone":  # It is the base of Mamba and of detectors, and so lies only in a class with a head.
        return not config.architecture.endswith("Model")
    is_known = root in (*_BODY_ROOTS, *_COMMON_BASES, *_BORROWED_BASES) or _PART_ROOTS.fullmatch(root) is not None
    is_own_part = root.endswith("_model") and root.removesuffix("_model") in config.model_type.split("_")
    return is_known or is_own_part or _is_named_for_type(root, config)


def _is_named_for_type(root: str, config: Config) -> bool:
    """Return whether a module is named for the model's family, as `gpt_neox` is, or `dinov2` and `swin`."""
    word = root.replace("_", "").lower()
    family = re.sub(r"[-_]", "", config.model_type)
    if not word[:1].isalpha():
        return False
    is_start = config.architecture.lower().startswith(word) or family.startswith(word)
    return is_start or (bool(family) and family in word)
