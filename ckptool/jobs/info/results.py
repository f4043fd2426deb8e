"""The types in which `info` gives its answer, and `Fields`, through which it reads side files and metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from ckptool import exit_codes, notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import read_side_file
from ckptool.errors import CkptoolError, short_path
from ckptool.jobs.fit import Misfit
from ckptool.jobs.ls import Totals
from ckptool.jobs.notebook_display import Displayable
from ckptool.jobs.report import abridge_result
from ckptool.tables.pickle_globals import PickleReport

_MAX_NUMBER = 2**63


class OptimizerState(Totals):
    """The size of a checkpoint's optimizer state, and how to leave it out."""

    exclude: list[str]
    """The names of its tensors."""
    command: str | None
    """The command that exports the model alone. None if the checkpoint has no weights, or no file."""

    __repr__ = abridge_result


class Adapter(Struct):
    """The settings of a LoRA or another adapter. One that is not recorded is None."""

    base: str | None = None
    """The name of the model that the adapter was trained on."""
    rank: int | None = None
    alpha: float | None = None
    targets: list[str] | None = None
    """The names of the modules that it adapts, or one pattern that matches them."""
    kind: str | None = None
    """`lora`, `dora`, `loha`, `lokr`, `diff` for whole differences alone, or another of PEFT's methods."""
    rank_range: tuple[int, int] | None = None
    """The least and the greatest, if its modules differ. `rank` is then None, or PEFT's default for them."""
    alpha_range: tuple[float, float] | None = None
    trigger_words: list[str] | None = None
    """Those that its author has recorded."""
    common_tags: list[str] | None = None
    """The commonest tags of its training images. A trigger word is often among them."""


class Model(Struct):
    """What a checkpoint and the files beside it say of the model. A fact that they do not give is None."""

    architecture: str | None = None
    layers: int | None = None
    """The number that its config gives. For an encoder with a decoder, it is the encoder's."""
    quantization: str | None = None
    """The method by which its weights are quantized, such as `gptq`."""
    adapter: Adapter | None = None
    family: str | None = None
    """The diffusion model whose shapes it has, or that it adapts, such as `Stable Diffusion XL`."""


class Training(Struct):
    """How far training had come when a checkpoint was saved. A figure that is not recorded is None."""

    step: int | None = None
    epoch: float | None = None
    loss: float | None = None
    learning_rate: float | None = None


class Info(Struct, Displayable, dict=True):
    """What `info` says of a checkpoint."""

    format: str
    path: str
    files: list[str]
    tensors: int
    elements: int
    nbytes: int
    dtypes: dict[str, Totals]
    """The dtypes that occur, the one with the most bytes first."""
    optimizer: OptimizerState | None
    metadata: dict[str, Any]
    pickle: PickleReport | None = None
    """None if the checkpoint has no pickle."""
    model: Model | None = None
    """None if nothing is known of the model."""
    parameters: int | None = None
    """None if there are no weights, or if the size of some is unknown."""
    roles: dict[str, Totals] | None = None
    """The roles that occur, or None if there are no tensors."""
    training: Training | None = None
    """None if nothing is known of the training."""
    notes: list[str] = []
    """The job's notes and warnings, and last what `parameters` leaves out and which loss `training` gives."""
    misfits: list[Misfit] = []
    """How the tensors are not what the model's `config.json` promises."""

    __repr__ = abridge_result

    def __post_init__(self) -> None:
        self.errors: list[CkptoolError] = []
        """The damage that the listing shows. It is no field, and so no key of the JSON."""

    @property
    def exit_code(self) -> int:
        """The code with which the command exits."""
        return exit_codes.ERROR if self.errors else 0


class InfoRow(Info):
    """What `info` says of one checkpoint among several. The new figures take in the trainer's files beside it."""

    step: int | None = None
    """The step that it records, or else the one in its name."""
    total_nbytes: int | None = None
    optimizer_nbytes: int | None = None
    optimizer_share: float | None = None
    """`optimizer_nbytes` as a fraction of `total_nbytes`."""
    error: str | None = None
    """The first damage that is known without reading values."""


class Fields:
    """The keys of a JSON object. Each lookup takes some keys, and returns the first value of its type, or None.

    A damaged file or an odd value is a warning, and no error.
    """

    def __init__(self, content: Mapping[str, Any], path: str | None = None) -> None:
        """A value of the wrong type gets one warning that names the file at `path`, or none if there is no path."""
        self.content = content
        self.path = path
        self._keys_warned_of: set[str] = set()
        self._sections: dict[str, Fields] = {}

    @classmethod
    def of_side_file(cls, catalog: Catalog, name: str) -> Fields:
        """Return those of the file called `name` beside a checkpoint. There are none if it is absent or damaged."""
        side_file = read_side_file(catalog, name, tolerated=(CkptoolError,))
        if side_file.error:
            notes.warn(f"{short_path(side_file.path)} is ignored: {side_file.error.cause}")
        return cls(side_file.content, side_file.path)

    def __bool__(self) -> bool:
        return bool(self.content)

    def get_section(self, key: str) -> Fields:
        """Return the object under `key`, which is empty if there is none."""
        if key not in self._sections:
            value = self.content.get(key)
            self._sections[key] = Fields(value if isinstance(value, dict) else {}, self.path)
        return self._sections[key]

    def get_json(self, key: str) -> Fields:
        """Return an object that is stored as JSON text, which is empty if there is none."""
        try:
            value = json.loads(self.get_text(key) or "{}")
        except (ValueError, RecursionError):
            value = None
        return Fields(value if isinstance(value, dict) else {}, self.path)

    def get_text(self, *keys: str) -> str | None:
        """Return a string that is not empty."""
        text: str | None = self._get(keys, str, "text")
        return text if text else None

    def get_names(self, *keys: str) -> list[str] | None:
        """Return a list of strings. One string counts as a list of one."""
        names: list[str] | str | None = self._get(keys, list[str] | str, "a list of names")
        return [names] if isinstance(names, str) else names

    def get_count(self, *keys: str) -> int | None:
        """Return a whole number of at least 0. It may be text, which is all that safetensors can store."""
        count: int | None = self._get(keys, int, "a whole number")
        return count if count is not None and count >= 0 else None

    def get_number(self, *keys: str) -> float | None:
        """Return any number, which may be stored as text."""
        number: float | None = self._get(keys, int | float, "a number")
        return number

    def _get(self, keys: tuple[str, ...], kind: Any, description: str) -> Any:
        for key in keys:
            if self.content.get(key) is None:
                continue
            try:
                value = msgspec.convert(self.content[key], kind, strict=False)
                if not isinstance(value, int) or abs(value) < _MAX_NUMBER:
                    return value
            except (msgspec.ValidationError, UnicodeError):
                pass
            # Some models give a list or an object, with a value for each of their parts. That is no mistake.
            is_for_parts = isinstance(self.content[key], list | dict)
            if self.path and not is_for_parts and key not in self._keys_warned_of:
                self._keys_warned_of.add(key)
                notes.warn(f'{short_path(self.path)}: "{key}" is ignored, since it is not {description}')
        return None
