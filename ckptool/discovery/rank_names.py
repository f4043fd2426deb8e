"""Recognises the files and folders that each hold one rank's share of a distributed save.

The patterns are left to `re` to compile on first use, since most folders need only one of them.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_NOT_GUESSED = "They do not say how they fit together, and ranks are never joined by guessing. "
_JOIN_HINT = _NOT_GUESSED + "Give the axis of each tensor that is split with `join=`, or name one of them."
PIPELINE_HINT = (
    "Each stage numbers its own layers, and stages are never joined by guessing. "
    "Name one file, or merge them with the tool that wrote them."
)
_DEEPSPEED_HINT = (
    "Only ZeRO alone and pipelines of layers are joined, and other saves are never joined by guessing. "
    "Name one file, or merge them with DeepSpeed's own tools."
)
_LAYERS_HINT = "They are joined in a folder that holds the files of that save alone. Name such a folder, or one file."

_RANK_LAYOUTS = {
    r"expp_rank_\d+|expert_\d+_mp_rank": ("DeepSpeed's files of an expert-parallel run", _DEEPSPEED_HINT),
    r"layer_\d+(-model_\d+)?.model_states": ("DeepSpeed's files of a pipeline-parallel run", _LAYERS_HINT),
    r"zero_pp_rank_\d+_mp_rank_0*[1-9]": ("DeepSpeed ZeRO's files of a tensor-parallel run", _DEEPSPEED_HINT),
    r"zero_pp_rank_\d+": ("DeepSpeed ZeRO's per-rank files", _JOIN_HINT),
    r"mp_rank_\d+.model_states": ("DeepSpeed's files of a tensor-parallel run", _JOIN_HINT),
    r"mp_rank_\d+(_\d+)+$": ("Megatron's folders of a pipeline-parallel or expert-parallel run", PIPELINE_HINT),
    r"mp_rank_\d+$": ("Megatron's per-rank folders", _JOIN_HINT),
    r"consolidated\.\d+\.": ("a model-parallel model's per-rank files", _JOIN_HINT),
    r"(?i:(^|[^a-z])pp(_rank)?[-_=.]?0*[1-9])": ("the per-rank files of a pipeline-parallel run", PIPELINE_HINT),
    r"(?i:(^|[^a-z])(rank|[mtp]p)[-_=.]?\d+)": ("per-rank files", _JOIN_HINT),
}
"""For each pattern of names, what they are called and a hint. The first pattern that fits a name counts."""
_ANY_RANK_NAME = "|".join(_RANK_LAYOUTS)
_TRAINERS_RANK_NAME = "|".join(list(_RANK_LAYOUTS)[:-2])
"""The layouts that a known trainer writes, which are all but the last two."""

_ZERO_NAME = r"(bf16_)?(?:zero_pp_rank_(0|[1-9][0-9]{0,4})_)?mp_rank_(0[0-9]|[1-9][0-9]{1,4})_(model|optim)_states\.pt"
_UNJOINED_DEEPSPEED_NAME = r"(layer_\d|expert_\d|expp_rank_\d|mp_rank_0*[1-9]).*_states\.pt"
_RANK_NUMBER = r"(?i)(?:(?<![a-z])(?<!pp_)rank[-_=.]?|consolidated\.|model(?=[0-9]+-mp[0-9]))([0-9]{1,5})(?![0-9])"
"""DeepSeek calls the file of rank 3 of 8 `model3-mp8.safetensors`."""
_PARALLEL_NUMBER = r"(?i)(?<![a-z])[mt]p[-_=.]?([0-9]{1,5})(?![0-9])"
_SIGN_OF_RANKS = r"rank|-model_states|consolidated|[mt]p[-_=.]?[0-9]|(?<![0-9])0+[^0-9/]*$"
_LAST_NUMBER = r"(?<![0-9])([0-9]{1,5})[^0-9]*$"
_WORLD_SIZE = r"(?:world_size[-_=]?|[0-9][-_]of[-_]|model[0-9]+-mp)([0-9]{1,5})(?![0-9])"
_MEGATRON_STAGE = r"(^|/)mp_rank_\d+(_\d+)+/"
_STAGE_NUMBER = r"(?i)(?<![a-z])(?<!zero_)pp(?:_rank)?[-_=.]?([0-9]+)"
_LAYER_NAME = r"layer_([0-9]{2}|[1-9][0-9]{2,4})(?:-model_([0-9]{2}|[1-9][0-9]{2}))?-model_states\.pt"


class NumberedName(NamedTuple):
    """A name, cut around the number that may be its rank."""

    prefix: str
    number_text: str
    suffix: str

    @classmethod
    def around(cls, match: re.Match[str]) -> NumberedName:
        """Cut the text of a match around its first group."""
        return cls(match.string[: match.start(1)], match[1], match.string[match.end(1) :])


class ZeroName(NamedTuple):
    """The name of a file that DeepSpeed's ZeRO writes."""

    is_model: bool
    """Whether it is a model file, and not an optimizer's."""
    rank: int | None
    """None for the one model file of stages 1 and 2."""
    precision_prefix: str = ""
    mp_rank: int = 0
    """The rank under tensor parallelism. Under Ulysses, DeepSpeed 0.18 puts the sequence-parallel rank here."""

    def __str__(self) -> str:
        rank_prefix = "" if self.rank is None else f"zero_pp_rank_{self.rank}_"
        kind = "model" if self.is_model else "optim"
        return f"{self.precision_prefix}{rank_prefix}mp_rank_{self.mp_rank:02}_{kind}_states.pt"


class LayerName(NamedTuple):
    """The name of the file of one layer of a DeepSpeed pipeline."""

    number: int
    rank: int | None
    """The rank under tensor parallelism. It is None if the run's topology has no such axis."""

    @classmethod
    def parse(cls, path: str) -> LayerName | None:
        """Return the numbers in the last part of `path`, or None if that is not a layer's name."""
        match = re.fullmatch(_LAYER_NAME, os.path.basename(path))
        return cls(int(match[1]), int(match[2]) if match[2] else None) if match else None

    def __str__(self) -> str:
        return f"layer_{self.number:02}{'' if self.rank is None else f'-model_{self.rank:02}'}-model_states.pt"


def is_rank_name(name: str) -> bool:
    """Return whether a file or folder is named as one rank's share."""
    return re.search(_ANY_RANK_NAME, name) is not None


def may_be_in_rank_set(path: str) -> bool:
    """Return whether a path may name a rank, or ends in the number 0. Every set of ranks has such a path."""
    return re.search(_SIGN_OF_RANKS, path.lower()) is not None


def parse_zero_name(name: str) -> ZeroName | None:
    """Return the kind and the rank of a file of ZeRO, and None for any other name."""
    return None if re.fullmatch(_UNJOINED_DEEPSPEED_NAME, name) else parse_engine_name(name)


def parse_engine_name(name: str) -> ZeroName | None:
    """Return the kind and the ranks of any model file or optimizer file of DeepSpeed, such as that of a later stage."""
    match = re.fullmatch(_ZERO_NAME, name)
    if match is None:
        return None
    rank = int(match[2]) if match[2] else None
    return ZeroName(match[4] == "model", rank, precision_prefix=match[1] or "", mp_rank=int(match[3]))


def are_unjoined_deepspeed_names(names: Sequence[str]) -> bool:
    """Return whether such files are not ZeRO's alone, but those of tensor, pipeline or expert parallelism."""
    # Each tensor-parallel rank has ZeRO ranks of its own, which count from 0. Ulysses numbers all the ranks through.
    zero_names = [parsed for name in names if (parsed := parse_zero_name(name))]
    if any(name.mp_rank > (name.rank or 0) for name in zero_names):
        return True
    return any(re.fullmatch(_UNJOINED_DEEPSPEED_NAME, name) for name in names)


def split_at_rank(name: str) -> NumberedName | None:
    """Cut a name around the last number that it calls a rank, if it has one."""
    matches = list(re.finditer(_RANK_NUMBER, name)) or list(re.finditer(_PARALLEL_NUMBER, name))
    return NumberedName.around(matches[-1]) if matches else None


def split_at_last_number(name: str) -> NumberedName | None:
    """Cut a name around its last number, if it has one."""
    match = re.search(_LAST_NUMBER, name)
    return NumberedName.around(match) if match else None


def could_count_ranks(numbers: Collection[int]) -> bool:
    """Return whether some numbers start at 0 and lie close together, as the rank of a LoRA does not."""
    return 0 in numbers and max(numbers) < 2 * len(numbers)


def parse_world_size(name: str) -> int | None:
    """Return the number of ranks that a name gives, as `model_world_size_8_rank_0.pt` and `rank_0_of_8.pt` do."""
    match = re.search(_WORLD_SIZE, name)
    return int(match[1]) if match else None


def are_pipeline_stages(paths: Sequence[str]) -> bool:
    """Return whether the paths of some ranks' files show them to belong to a pipeline."""
    stages = {tuple(re.findall(_STAGE_NUMBER, path)) for path in paths}
    layers = {layer.number for path in paths if (layer := LayerName.parse(path))}
    return len(stages) > 1 or len(layers) > 1 or any(re.search(_MEGATRON_STAGE, path) for path in paths)


def has_unjoined_zero_files(paths: Sequence[str]) -> bool:
    """Return whether the paths include ZeRO's files of a run that has another kind of parallelism too."""
    names = [os.path.basename(path) for path in paths]
    return any("zero_pp_rank_" in name for name in names) and are_unjoined_deepspeed_names(names)


def describe_ranks(names: Sequence[str]) -> tuple[str, str] | None:
    """Return what kind of per-rank files are among `names` and a hint, or None if fewer than two are per-rank."""
    rank_names = [name for name in names if is_rank_name(name)]
    if len(rank_names) < 2:
        return None
    for pattern, description in _RANK_LAYOUTS.items():
        if any(re.search(pattern, name) for name in rank_names):
            return description
    return None


class RankPath(NamedTuple):
    """A path of which the file, or else its folder, is named as one rank's share."""

    folder: str
    """The folder in which the other ranks would lie."""
    name: str
    rest: str
    """What follows `name` in the path."""

    @classmethod
    def parse(cls, path: str) -> RankPath | None:
        """Return the parts of `path`, or None if it names no rank."""
        for start in (path, os.path.dirname(path)):
            folder, name = os.path.split(start)
            if is_rank_name(name) or re.search(_STAGE_NUMBER, name):
                return cls(folder, name, path.removeprefix(start))
        return None

    @property
    def is_sure(self) -> bool:
        """Whether only a rank has such a name. `lora_rank8.pt` and `run_tp2/` merely look like one."""
        return re.search(_TRAINERS_RANK_NAME, self.name) is not None or self._world_size > 1

    @property
    def implies_others(self) -> bool:
        """Whether the name alone shows that there are other ranks. A model that needs only one has the number 0."""
        match = re.search(_TRAINERS_RANK_NAME, self.name)
        return self._world_size > 1 or bool(match and re.search("[1-9]", match[0]))

    @property
    def hint(self) -> str:
        """How the ranks are joined."""
        hints = (hint for pattern, (_, hint) in _RANK_LAYOUTS.items() if re.search(pattern, self.name))
        hint = next(hints, None)
        if hint == _LAYERS_HINT:
            return "Name the folder of all the layers, which joins them."
        if hint == _JOIN_HINT:
            return "Name the folder of all the ranks, and give the axis of each tensor that is split with `join=`."
        return "Merge the ranks with the tool that wrote them."

    @property
    def set_key(self) -> tuple[str, ...]:
        """What is equal for the ranks of one save. A known trainer's name may have a number for each parallelism."""
        if re.search(_TRAINERS_RANK_NAME, self.name):
            return self.folder, re.sub(r"\d+", "0", self.name), self.rest
        return self.folder, self._numbered.prefix, self._numbered.suffix, self.rest

    def find_set(self, names: Sequence[str]) -> list[str]:
        """Return the paths of the ranks of its save, given the `names` in `folder`. The first is the lowest rank's."""
        others = (self._replace(name=name) for name in names if RankPath.parse(name))
        ranks = [other for other in others if other.set_key == self.set_key]
        if not re.search(_TRAINERS_RANK_NAME, self.name):
            ranks.sort(key=lambda rank: rank._number)
            ranks = ranks if self.is_sure or could_count_ranks({rank._number for rank in ranks}) else []
        return [posixpath.join(self.folder, rank.name) + self.rest for rank in ranks]

    def guess_first_names(self) -> list[str]:
        """Return the names of the ranks 0 and 1, for a folder that cannot be listed."""
        prefix, text, suffix = self._numbered
        return [f"{prefix}{number:0{len(text)}}{suffix}" for number in (0, 1)]

    @property
    def _numbered(self) -> NumberedName:
        match = re.search(_STAGE_NUMBER, self.name) or re.search("([0-9]+)", self.name)
        assert match is not None
        return split_at_rank(self.name) or NumberedName.around(match)

    @property
    def _number(self) -> int:
        return int(self._numbered.number_text)

    @property
    def _world_size(self) -> int:
        has_count = "world_size" in self.name or re.match(r"[-_]of[-_]|-mp", self._numbered.suffix)
        return (has_count and parse_world_size(self.name)) or 1
