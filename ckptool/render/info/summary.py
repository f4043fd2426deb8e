"""Word the few lines that say what a checkpoint is, how large, at what step, and what its pickle names."""

from typing import NamedTuple

from ckptool.figures import format_count, format_number, format_percent, format_short_count, format_size
from ckptool.jobs.info import Adapter, Info, Model, OptimizerState, Totals, Training
from ckptool.render.info.metadata import select_settings
from ckptool.tables.pickle_globals import PickleReport

_MAX_SETTINGS_CHARACTERS = 120
_MAX_TARGETS = 8


class Fact(NamedTuple):
    """A line of the summary holds text that is not escaped yet."""

    label: str
    text: str
    is_alarming: bool = False


def list_facts(info: Info) -> list[Fact]:
    """Return the lines of the summary. What is not known gets no line."""
    facts = []
    if info.model:
        facts.append(Fact("model", _describe_model(info.model)))
        if info.model.adapter:
            facts.append(Fact("adapter", _describe_adapter(info.model.adapter)))
    if info.parameters is not None:
        rounded = f" ({format_short_count(info.parameters)})" if info.parameters >= 1_000_000 else ""
        facts.append(Fact("parameters", f"{info.parameters:,}{rounded}"))
    facts.append(Fact("size", _describe_size(info)))
    if info.training:
        facts.append(Fact("training", _describe_training(info.training)))
    facts.append(Fact("settings", _describe_settings(info)))
    if info.pickle:
        facts.append(Fact("pickle", _describe_pickle(info.pickle), is_alarming=bool(info.pickle.dangerous)))
    facts += [Fact("note", note) for note in info.notes]
    return [fact for fact in facts if fact.text]


def describe_optimizer_state(optimizer: OptimizerState, info: Info) -> str:
    """Return a sentence on the size of the optimizer state. It leads up to any command that drops it."""
    size = format_size(optimizer.nbytes)
    share = format_percent(optimizer.nbytes, info.nbytes)
    sentence = f"Optimizer state is {size} ({share}) in {format_count(optimizer.tensors, 'tensor')}."
    if optimizer.command:
        return f"{sentence} To export the model alone:"
    return sentence if "weight" in (info.roles or {}) else f"{sentence} This checkpoint holds no model weights."


def describe_globals(pickle: PickleReport) -> str:
    """Return how many globals a pickle names, and whether torch would load it by default."""
    verdict = "accept" if pickle.weights_only else "refuse"
    return f"It names {format_count(len(pickle.globals), 'global')}. torch.load(weights_only=True) would {verdict} it."


def format_totals(label: str, totals: Totals | Info) -> list[str]:
    """Return the cells of one row of a table of totals."""
    return [label, f"{totals.tensors:,}", f"{totals.elements:,}", format_size(totals.nbytes)]


def _describe_model(model: Model) -> str:
    parts = [model.architecture] if model.architecture else []
    if model.layers is not None:
        parts.append(format_count(model.layers, "layer"))
    if model.quantization:
        parts.append(f"{model.quantization} quantization")
    return ", ".join(parts)


def _describe_adapter(adapter: Adapter) -> str:
    parts = [f"for {adapter.base}"] if adapter.base else []
    if adapter.rank is not None:
        parts.append(f"rank {adapter.rank}")
    if adapter.alpha is not None:
        parts.append(f"alpha {format_number(adapter.alpha)}")
    if adapter.targets:
        parts.append(f"on {_describe_targets(adapter.targets)}")
    return ", ".join(parts)


def _describe_targets(targets: list[str]) -> str:
    """Return the targets, or their kinds where they are many. PEFT lists each layer's own after `all-linear`."""
    if len(targets) <= _MAX_TARGETS:
        return ", ".join(sorted(targets))
    kinds = sorted({target.rpartition(".")[2] for target in targets})
    if len(kinds) > _MAX_TARGETS:
        kinds = [*kinds[:_MAX_TARGETS], "…"]
    return f"{len(targets):,} targets: {', '.join(kinds)}"


def _describe_settings(info: Info) -> str:
    """Return as many of the run's hyperparameters as fit in two lines or so."""
    settings = select_settings(info)
    parts: list[str] = []
    for key, value in settings.items():
        part = f"{key}={format_number(value) if isinstance(value, float) else value}"
        if len(", ".join([*parts, part])) <= _MAX_SETTINGS_CHARACTERS:
            parts.append(part)
    if parts and len(parts) < len(settings):
        parts.append(f"and {len(settings) - len(parts):,} more")
    return ", ".join(parts)


def _describe_size(info: Info) -> str:
    text = f"{format_size(info.nbytes)} in {format_count(info.tensors, 'tensor')}"
    if info.dtypes:
        main_dtype, totals = next(iter(info.dtypes.items()))
        if len(info.dtypes) == 1:
            text += f", all {main_dtype}"
        elif totals.nbytes > info.nbytes / 2:
            text += f", most of it {main_dtype}"
    return text


def _describe_training(training: Training) -> str:
    parts = [] if training.step is None else [f"step {training.step:,}"]
    for label, value in (("epoch", training.epoch), ("loss", training.loss), ("learning rate", training.learning_rate)):
        if value is not None:
            parts.append(f"{label} {format_number(value)}")
    return ", ".join(parts)


def _describe_pickle(pickle: PickleReport) -> str:
    if pickle.dangerous:
        return f"DANGEROUS to load: it names {', '.join(pickle.dangerous)}"
    doubt = "" if pickle.weights_only else ", but torch.load would refuse it by default"
    return f"names nothing that is known to be dangerous{doubt}"
