"""A misfit, and the two things between which it is found: a model's tensors and its config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ckptool.conventions import TIE_KEY, is_head_tied, list_sections
from ckptool.patterns import compile_lazily
from ckptool.tensors.selection import Shape

Kind: TypeAlias = Literal["prefix", "peft", "placeholder", "shape", "head", "missing", "layers"]
Shapes: TypeAlias = Mapping[str, Shape | None]
"""The shape of each tensor's values. It is None where that is not known, as for a lost or undecodable tensor."""

LAYER_NAME = compile_lazily(r"((?:[^.]*\.)*?(?:layers?|h|blocks?|transformer_blocks))\.(\d{1,9})\.(.*)", re.DOTALL)
"""The groups are the outermost stack of layers that a tensor is in, the number of its layer, and its name in there."""
_MAX_SECTION_DEPTH = 3


class Misfit(Struct):
    """One way in which a model's tensors are not what its `config.json` promises."""

    kind: Kind
    name: str | None
    """The tensor, if it is about one. Where several have the same fault, this is the first."""
    cause: str
    hint: str
    """What to do about it."""
    renames: list[str] = []
    """The rules for `rename=` that mend it, if any do."""
    command: str | None = None
    """The command that writes a mended copy, if ckptool can."""

    def __str__(self) -> str:
        subject = "" if self.name is None else f'tensor "{self.name}": '
        return f"{subject}{self.cause}. {self.hint}"


class Config:
    """The content of a `config.json`, in which a value of an unexpected type promises nothing."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content = content
        self.sections = list(_iter_sections(content, _MAX_SECTION_DEPTH))
        """The whole and the objects in it, which describe the parts of a composite model."""
        self.main = next(iter(list_sections(content)), content)
        """The section of the language model, or else the whole."""
        model_type = content.get("model_type")
        self.model_type = model_type if isinstance(model_type, str) else ""
        classes = content.get("architectures")
        self.architecture = classes[0] if isinstance(classes, list) and classes and isinstance(classes[0], str) else ""

    @property
    def is_for_transformers(self) -> bool:
        """Whether it is one of transformers', and not of diffusers, timm or a training script."""
        is_typed = bool(self.model_type or self.architecture) or "num_hidden_layers" in self.content
        return is_typed and "_class_name" not in self.content

    @property
    def has_custom_code(self) -> bool:
        """Whether the model brings its own class, which may give names and settings any meaning."""
        return bool(self.content.get("auto_map"))

    @property
    def is_composite(self) -> bool:
        """Whether it describes several models, such as a language model and a vision tower."""
        return self.main is not self.content or any("model_type" in section for section in self.sections[1:])

    @property
    def unties_head(self) -> bool:
        """Whether it gives the head a weight of its own. Before transformers 5, a silent section had its own say."""
        is_old = str(self.content.get("transformers_version", "4.")).startswith("4.")
        return (TIE_KEY in self.main or not is_old) and is_head_tied(self.content) is False

    @property
    def is_quantized(self) -> bool:
        return self.has_setting("quantization(_config)?|compression_config")

    def has_setting(self, pattern: str) -> bool:
        """Return whether any section sets a key that matches `pattern` to something other than zero or nothing."""
        return any(self._iter_settings(pattern))

    def find_sizes(self, pattern: str) -> set[int]:
        """Return the positive numbers under the keys that match `pattern`, in any section."""
        lists = (value if isinstance(value, list) else [value] for value in self._iter_settings(pattern))
        return {size for sizes in lists for size in sizes if type(size) is int and size > 0}

    def _iter_settings(self, pattern: str) -> Iterator[Any]:
        matches = re.compile(pattern).fullmatch
        return (value for section in self.sections for key, value in section.items() if matches(key))


def _iter_sections(content: Mapping[str, Any], depth: int) -> Iterator[Mapping[str, Any]]:
    yield content
    for value in content.values():
        if depth and isinstance(value, dict):
            yield from _iter_sections(value, depth - 1)
