"""The types in which `info` gives its answer."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from ckptool import exit_codes
from ckptool.errors import CkptoolError
from ckptool.jobs.ls import Totals
from ckptool.jobs.notebook_display import Displayable
from ckptool.tables.pickle_globals import PickleReport


class OptimizerState(Totals):
    """The size of a checkpoint's optimizer state, and how to leave it out."""

    exclude: list[str]
    """The names of its tensors."""
    command: str | None
    """The command that exports the model alone. None if the checkpoint has no weights, or no file."""


class Adapter(Struct):
    """The settings of a LoRA or another adapter. One that is not recorded is None."""

    base: str | None = None
    """This names the model that the adapter was trained on."""
    rank: int | None = None
    alpha: float | None = None
    targets: list[str] | None = None
    """These are the names of the modules that it adapts, or one pattern that matches them."""


class Model(Struct):
    """What a checkpoint and the files beside it say of the model. A fact that they do not give is None."""

    architecture: str | None = None
    layers: int | None = None
    """This is the number that its settings give. For an encoder with a decoder, it is the encoder's."""
    quantization: str | None = None
    """This is the method by which its weights are quantized, such as `gptq`."""
    adapter: Adapter | None = None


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
    """The dtype with the most bytes comes first."""
    optimizer: OptimizerState | None
    metadata: dict[str, Any]
    pickle: PickleReport | None = None
    """This is None if the checkpoint has no pickle."""
    model: Model | None = None
    """This is None if nothing is known of the model."""
    parameters: int | None = None
    """This is None if there are no weights, or if the size of some is unknown."""
    roles: dict[str, Totals] | None = None
    """This has the roles that occur. It is None if there are no tensors."""
    training: Training | None = None
    """This is None if nothing is known of the training."""
    notes: list[str] = []
    """The job's notes and warnings, and last what `parameters` leaves out and which loss `training` gives."""

    def __post_init__(self) -> None:
        self.errors: list[CkptoolError] = []
        """The damage that the listing shows. It is no field, and so no key of the JSON."""

    @property
    def exit_code(self) -> int:
        """The code with which the command exits."""
        return exit_codes.ERROR if self.errors else 0
