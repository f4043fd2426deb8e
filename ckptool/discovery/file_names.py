"""Tells what a file is for by its name alone. Step numbers and ranks have modules of their own."""

import os
import re
from functools import lru_cache

from ckptool.formats import registry
from ckptool.formats.shards import is_index_name, without_index_suffix, without_shard_numbers
from ckptool.patterns import compile_lazily

_UNFINISHED = compile_lazily(
    r"(\.(tempstate\d*|tmp|partial|part|incomplete|crdownload)|_temp(_[0-9a-f]+)?|[-_.]tmp(-\d+)?)$|^tmp-checkpoint-\d"
)
_BACKUP = compile_lazily(r"(\.(bak|bkp|old|orig)|~)$")
_STEP_NAME = compile_lazily(r"\d+|.*(step|iter|iteration|epoch|ckpt|checkpoint)s?[-_=.]?\d.*", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (
    *(".json", ".jsonl", ".md", ".txt", ".py", ".yaml", ".yml", ".toml", ".jinja", ".csv", ".log", ".pbtxt"),
    *(".tiktoken", "tokenizer.model", "spiece.model", "bpe.model"),
    *("LICENSE", "NOTICE", "README"),
)
_MEDIA_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".dcm", ".xml"),
    *(".wav", ".flac", ".mp3", ".ogg", ".mp4", ".avi"),
)
_DIGITS = compile_lazily(r"[0-9]+")
_FRACTION = compile_lazily(r"\d\.\d")

LAST_WORDS = frozenset({"last", "latest"})
"""A trainer uses these words for the checkpoint that it overwrites at each save."""
_TRAINER_WORDS = compile_lazily(r"optim(izer)?s?|schedulers?|scaler|sampler|dataloader|dl|rng|random|args")
"""The words for the state that a trainer saves beside the model."""
_RECORD_WORDS = compile_lazily(
    r"loss(es)?|metrics?|history|logs?|stats|statistics|results?|scores?|rewards?|accuracy|accuracies|evaluations?|"
    r"pred(iction)?s?|outputs?|logits|labels?|targets?|samples?|latents|features|data(set)?|indices|vocab|mean|std|class"
)
"""The words for arrays that a run reads or logs, and that are no model."""
_NEUTRAL_WORDS = compile_lazily(
    r"train(ing|er)?|val(id(ation)?)?|eval|test|states?|dict|steps?|epochs?|rank|lr|checkpoint"
)
"""The words that may go with either kind."""
_MODEL_WORDS = compile_lazily(
    r".*model|weights|params|adapter|lora|embeds|consolidated|checkpoint|ckpt|best|final|last|latest"
)


def base_name(path: str) -> str:
    """Return the last part of `path`, without the `-???-of-M` that stands for a set of shards."""
    return without_shard_numbers(os.path.basename(path))


def is_unfinished(path: str) -> bool:
    """Return whether `path` has a name that writers and downloaders use until they are done."""
    return _UNFINISHED.search(os.path.basename(path.rstrip("/"))) is not None


def as_finished(path: str) -> str:
    """Return the name that an unfinished file or folder will get."""
    return _UNFINISHED.sub("", path.replace(".orbax-checkpoint-tmp", ".tmp").replace("tmp-checkpoint-", "checkpoint-"))


def is_document(name: str) -> bool:
    """Return whether a file is named as a text, a picture or a log, which lie beside checkpoints of every format."""
    if name.lower().endswith(_MEDIA_SUFFIXES):
        return True
    return (name.endswith(_DOCUMENT_SUFFIXES) and not is_index_name(name)) or ".tfevents." in name


def is_step_name(name: str) -> bool:
    """Return whether `name` clearly gives a step, as `checkpoint-500` and `500` do and `text_encoder_2` does not."""
    return _STEP_NAME.fullmatch(name) is not None


def is_version_name(name: str) -> bool:
    """Return whether `name` is that of the folder which Lightning's loggers make for each run, such as `version_0`."""
    return name.startswith("version_") and name.removeprefix("version_").isdigit()


def split_words(name: str) -> list[str]:
    """Return the runs of letters in `name`, in lower case."""
    return re.findall(r"[^\W\d_]+", name.lower())


def match_megatron_file(path: str) -> re.Match[str] | None:
    """Match the path of one of Megatron's ranks. The groups are what precedes its folder, and the file's name."""
    return re.fullmatch(r"(|.*/)mp_rank_\d+(?:_\d+){0,2}/(model_(?:optim_)?rng\.pt)", path)


def is_trainer_state(path: str) -> bool:
    """Return whether a file or folder is named as a trainer's own state, as `optimizer.pt` is."""
    if base_name(path).startswith("custom_checkpoint_"):  # Accelerate so names any object that a user registers.
        return True
    if base_name(path).startswith(("extra_state_world_size_", "distrib_optim.", "common.pt")):  # verl's and Megatron's
        return True
    if path.endswith((".pdopt", ".pdstates")):  # These are Paddle's.
        return True
    words = _distinctive_words(path)
    return bool(words) and all(_TRAINER_WORDS.fullmatch(word) for word in words)


def is_auxiliary(path: str) -> bool:
    """Return whether a file is named as something other than a model: a trainer's state, a log, data or a backup."""
    return _is_auxiliary_name(_DIGITS.sub("0", base_name(path)))


@lru_cache(maxsize=256)  # The thousands of steps of a run have one name once their numbers are made equal.
def _is_auxiliary_name(path: str) -> bool:
    if is_trainer_state(path) or _BACKUP.search(path):
        return True
    stem = without_format_suffix(path)
    if "=" in stem or _FRACTION.search(stem) or "checkpoint" in stem:
        return False  # A model may be named after its score, as `val_loss=0.12.ckpt` is.
    words = _distinctive_words(path)
    return bool(words) and all(_RECORD_WORDS.fullmatch(word) for word in words)


def is_model_name(path: str) -> bool:
    """Return whether the name alone shows a file to be a model, as `final.pt` does and `final_scores.npy` does not."""
    words = split_words(without_format_suffix(path))
    if "=" in os.path.basename(path) and is_step_name(base_name(path)):
        return True
    if any(_RECORD_WORDS.fullmatch(word) for word in words):
        return False
    return any(_MODEL_WORDS.fullmatch(word) for word in words)


def _distinctive_words(path: str) -> list[str]:
    """Return the words of a name that say what kind of thing it holds."""
    words = split_words(without_format_suffix(path).replace("world_size", ""))
    return [word for word in words if not _NEUTRAL_WORDS.fullmatch(word)]


def without_format_suffix(path: str) -> str:
    """Return the last part of `path`, without shard numbers and without the ending of its format or its index."""
    name = without_index_suffix(base_name(path))
    suffixes = [suffix for suffix in registry.checkpoint_suffixes() if name.endswith(suffix)]
    if suffixes:
        return name.removesuffix(max(suffixes, key=len))
    return re.sub(r"\.[a-z]+$", "", name)


def model_name(path: str) -> str:
    """Return the name without the format's words: `model` for both `model.safetensors` and `pytorch_model.bin`."""
    name = without_format_suffix(path)
    for format in registry.iter_formats():
        for prefix in format.framework_prefixes:
            if name.startswith(f"{prefix}model"):
                return name.removeprefix(prefix)
    return name
