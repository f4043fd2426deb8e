"""The names by which trainers and libraries record a step, wrap a model, tie weights and call their side files.

No format lays these down, so every layer looks them up here. `ls` imports this module, which must stay light.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from ckptool.patterns import compile_lazily

# Steps

STEP_KEYS = (
    "global_step",  # Lightning, TensorFlow, Hugging Face's Trainer
    "global_steps",  # DeepSpeed
    "iteration",  # Megatron, Detectron2
    "iter_num",  # nanoGPT
    "meta.iter",  # MMEngine
    "completed_steps",
    "num_updates",
    "train_step",
    "step",
    "ss_steps",  # kohya's LoRA trainer
)
"""The keys of the count of training steps, the likeliest first. An epoch is no step."""
VAGUE_STEP_KEYS = ("steps", "iter")
"""Keys of that count too, unless they are among settings, where they give the length of the run."""

# Wrappers: the parts of a tensor's name that the model itself does not know

TORCH_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""What `torch.compile`, FSDP and activation checkpointing put around any module, however deep in the model."""
MODULE_WRAPPERS = ("module", "_forward_module")
"""What DistributedDataParallel, DeepSpeed and Lightning put around the whole model."""
PEFT_PREFIX = "base_model.model."
"""What PEFT puts before every name of the model that it adapts."""
STATE_DICT_KEYS = (
    *("state_dict", "model_state_dict", "net_state_dict", "network_state_dict"),
    *("statedict", "model_statedict", "net_statedict", "network_statedict"),
    *("model_state", "model_weights"),
)
"""The keys under which training scripts save a model, and nothing else."""
MODEL_KEYS = ("model", "net", "network", "params", "weights")
"""The keys of a whole model in some checkpoints, and of one of its modules in others."""
WRAPPERS = frozenset((*TORCH_WRAPPERS, *MODULE_WRAPPERS, *STATE_DICT_KEYS, *MODEL_KEYS))


def strip_wrappers(name: str, wrappers: frozenset[str] = WRAPPERS) -> str:
    """Return a name without the parts at its start that may be wrappers, so that it can be compared with others."""
    start = 0
    for separator in re.finditer(r"[./]", name):
        if name[start : separator.start()] not in wrappers:
            break
        start = separator.end()
    return name[start:]


INNER_WRAPPERS = (*TORCH_WRAPPERS, "module", "base_layer")
"""What may stand anywhere in a name. PEFT moves each layer that it adapts to `base_layer`."""
OLD_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias"}
"""The first BERTs have TensorFlow's words for the parameters of a norm."""
_DERIVED_BUFFER = compile_lazily(
    r"(^|\.)(num_batches_tracked|position_ids|token_type_ids|inv_freq|(cos|sin)_cached|masked_bias|att(n|ention)\.bias)$"
)


def is_derived_buffer(name: str) -> bool:
    """Return whether a buffer is named as one that a model makes itself, and that only some versions of it save."""
    return _DERIVED_BUFFER.search(name) is not None


# Side files: what libraries save beside the weights

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
PIPELINE_INDEX_NAME = "model_index.json"
MODULES_NAME = "modules.json"
"""The list of a sentence-transformers model's modules."""
ROUTER_NAME = "router_config.json"
"""The list of the modules within one that branches."""
TRAINER_STATE_NAME = "trainer_state.json"
CONFIG_OF_STEM = {"open_clip_model": "open_clip_config.json", "consolidated": "params.json"}
"""open_clip and Mistral's libraries load one file, `STEM.safetensors`, with a config of their own."""
METHOD_OF_QUANTIZER_FILE = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""AutoGPTQ, AutoAWQ and ModelOpt each write a file of their own, which need not name the method."""

Kind: TypeAlias = Literal["weights", "model", "tokenizer", "processor", "quantization", "adapter", "pipeline"]
"""The files of one kind fit only each other, so they come from one place and go together."""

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
SIDE_FILE_NAMES: dict[Kind, tuple[str, ...]] = {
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

LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")
"""The keys under which the config of a multimodal model has the settings of its language model."""
WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "dim")
LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
ENCODER_LAYER_KEYS = ("encoder_layers", "num_encoder_layers")
DECODER_LAYER_KEYS = ("decoder_layers", "num_decoder_layers")


def is_module_name(name: str) -> bool:
    """Return whether a name begins as that of a module of sentence-transformers does, such as `2_Dense`."""
    return re.match(r"\d+_[A-Z]", name) is not None


def list_sections(config: Mapping[str, Any], keys: tuple[str, ...] = LANGUAGE_MODEL_KEYS) -> list[dict[str, Any]]:
    """Return the objects that a model's config has under any of `keys`: by default, that of its language model."""
    return [config[key] for key in keys if isinstance(config.get(key), dict)]


# Ties: the weights that transformers makes one parameter

TIE_KEY = "tie_word_embeddings"
_EMBEDDINGS = (
    *("embed_tokens", "wte", "word_embedding", "word_embeddings", "shared", "embed_in", "tok_embeddings"),
    *("tokens_embed", "embeddings", "transformer.w"),
)
_HEADS = (
    *("lm_head", "lm_head.decoder", "lm_head.out_proj", "predictions.decoder", "mlm_score.decoder", "head.decoder"),
    *("embed_out", "proj_out", "output_projection", "vocab_projector", "generator_lm_head", "lm_loss"),
    "pred_layer.proj",
)
_EMBEDDING_ENDINGS = tuple(f".{module}.weight" for module in _EMBEDDINGS)
_HEAD_ENDINGS = tuple(f".{module}.weight" for module in _HEADS)


def is_embedding(name: str) -> bool:
    """Return whether a tensor is named as the token embedding of one of transformers' models."""
    return f".{name}".endswith(_EMBEDDING_ENDINGS)


def is_head(name: str) -> bool:
    """Return whether a tensor is named as an output layer that transformers may tie to the token embedding."""
    return name == "decoder.weight" or f".{name}".endswith(_HEAD_ENDINGS)


def is_head_tied(config: Mapping[str, Any]) -> bool | None:
    """Return whether a model's config ties its head to its embedding, or None if only the weights can tell.

    That is so if it is silent, and if its sections disagree, since models differ in which one they go by.
    """
    sections = [config, *list_sections(config, (*LANGUAGE_MODEL_KEYS, "decoder"))]
    answers = {bool(section[TIE_KEY]) for section in sections if isinstance(section.get(TIE_KEY), int)}
    return answers.pop() if len(answers) == 1 else None


# Conv1D: the linear layer of transformers that stores its weight as [inputs, outputs]

CONV1D_MODEL_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_NAMES = ("c_attn", "c_proj", "c_fc", "q_attn")


def has_conv1d_name(module: str) -> bool:
    """Return whether a module is named as a `Conv1D`. GPTBigCode and others use these names for `Linear` too."""
    return module.rpartition(".")[2] in _CONV1D_NAMES
