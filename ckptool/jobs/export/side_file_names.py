"""The names of the files that libraries look for in a model's folder. An export copies and removes only these."""

import os
import posixpath
import re
from typing import Any, Literal, TypeAlias

from ckptool.assembly.catalog import Catalog
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, METHOD_OF_QUANTIZER_FILE, PIPELINE_INDEX_NAME

Kind: TypeAlias = Literal["weights", "model", "tokenizer", "processor", "quantization", "adapter", "pipeline"]
"""The files of one kind fit only each other, so they come from one place and go together."""

ADAPTER_STEM = "adapter_model"
MODULES_NAME = "modules.json"
ROUTER_NAME = "router_config.json"
"""sentence-transformers lists a model's modules in `MODULES_NAME`, and those of a module that branches here."""
TEMPLATES_FOLDER = "additional_chat_templates"
TOKENIZER_FOLDER_SUFFIX = "_tokenizer"
"""A processor saves each tokenizer but its first in a folder such as `qformer_tokenizer`."""

VOCABULARY_NAMES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "vocab-src.json",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "prophetnet.tokenizer",
    "byte_maps.json",
    "tekken.json",
    "tiktoken.model",
    "qwen.tiktoken",
)
_NAMES: dict[Kind, tuple[str, ...]] = {
    "model": (
        CONFIG_NAME,
        "generation_config.json",
        MODULES_NAME,
        ROUTER_NAME,
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "scheduler_config.json",
        "guider_config.json",
    ),
    "tokenizer": (
        *VOCABULARY_NAMES,
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "merges.txt",
        "bpe.codes",
        "dict.txt",
        "emoji.json",
        "source.spm",
        "target.spm",
        "target_vocab.json",
        "vocab-tgt.json",
        "entity_vocab.json",
        "normalizer.json",
        "word_shape.json",
        "word_pronunciation.json",
        "chat_template.jinja",
        "chat_template.json",
    ),
    "processor": (
        "preprocessor_config.json",
        "video_preprocessor_config.json",
        "processor_config.json",
        "audio_tokenizer_config.json",
        "alphabet.json",
    ),
    "quantization": (
        *METHOD_OF_QUANTIZER_FILE,
        "quantization_config.json",
        "quantization_map.json",
        "quanto_qmap.json",
    ),
    "adapter": (ADAPTER_CONFIG_NAME,),
    "pipeline": (PIPELINE_INDEX_NAME, "modular_model_index.json"),
}
_KIND_OF_NAME = {name: kind for kind, names in _NAMES.items() for name in names}
USUAL_NAMES = (*_KIND_OF_NAME, "model.safetensors", "pytorch_model.bin")
"""What is asked for by name where a folder cannot be listed."""

_PATTERNS: dict[Kind, re.Pattern[str]] = {
    "tokenizer": re.compile(r"tokenizer(\.\d+)+\.json|tokenizer\.model\.v\d\w*|.+\.tiktoken"),
    "model": re.compile(r"sentence_\w+_config\.json"),
    "weights": re.compile(
        r"""((diffusion_)?(pytorch_|flax_)?model|(adapter|tf|rust|openvino)_model|consolidated|gptq_model-\d+bit-+\d+g)
        ([.](fp?\d+|bf16|int\d|(non[-_]?)?ema(_only)?|index|json) | -\d+-of-\d+
         | (?P<format>[.](safetensors|bin|h5|msgpack|ot|onnx|onnx[._]data|xml|flashpack)))+(?(format)|(?!))
        """,
        re.VERBOSE,
    ),
}
"""Weights are named by a stem, and then by their format, variant, shard or index in any order."""


def find_kind(path: str) -> Kind | None:
    """Return the kind of the file at a path within a model's folder, or None if no library looks for it."""
    folder, name = posixpath.split(path)
    if posixpath.basename(folder) == TEMPLATES_FOLDER:
        return "tokenizer" if name.endswith(".jinja") else None
    if name in _KIND_OF_NAME:
        return _KIND_OF_NAME[name]
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)


def is_adapter(catalog: Catalog) -> bool:
    """Return whether a checkpoint is named as PEFT names an adapter's weights."""
    return os.path.basename(catalog.shards[0].file.path).startswith(ADAPTER_STEM)


def list_named_folders(name: str, content: Any) -> list[str]:
    """Return the subfolders that a pipeline's index, a list of modules or a router's config names."""
    named: list[Any] = []
    if name == MODULES_NAME and isinstance(content, list):
        named = [module.get("path") for module in content if isinstance(module, dict)]
    elif name == ROUTER_NAME and isinstance(content, dict) and isinstance(content.get("types"), dict):
        named = list(content["types"])
    elif name == PIPELINE_INDEX_NAME and isinstance(content, dict):
        named = [part for part, value in content.items() if isinstance(value, list) and value and value[0]]
    # No name may lead out of the folder, or into a hidden one.
    return [folder for folder in named if isinstance(folder, str) and re.fullmatch(r"[^\W_][\w.-]*", folder)]
