"""Write the description of a checkpoint for a pipe: a line for each fact, with its key first."""

from collections.abc import Iterator

from msgspec.structs import asdict

from ckptool.figures import format_pipe_line
from ckptool.jobs.info import Info
from ckptool.render.info.metadata import format_metadata_value
from ckptool.text import escape


def iter_pipe_lines(info: Info) -> Iterator[str]:
    """Yield the lines. Programs rely on their order, so a new kind of line goes at the end."""
    yield format_pipe_line(["format", info.format])
    yield format_pipe_line(["path", info.path])
    for file in info.files:
        yield format_pipe_line(["file", file])
    yield format_pipe_line(["tensors", info.tensors])
    yield format_pipe_line(["elements", info.elements])
    yield format_pipe_line(["nbytes", info.nbytes])
    for dtype, totals in info.dtypes.items():
        yield format_pipe_line(["dtype", dtype, totals.tensors, totals.elements, totals.nbytes])
    if optimizer := info.optimizer:
        yield format_pipe_line(
            ["optimizer", optimizer.tensors, optimizer.elements, optimizer.nbytes, optimizer.command]
        )
    for key, value in info.metadata.items():
        yield f"metadata\t{escape(str(key))}\t{format_metadata_value(value)}"
    for role, totals in (info.roles or {}).items():
        yield format_pipe_line(["role", role, totals.tensors, totals.elements, totals.nbytes])
    for key, value in _collect_facts(info).items():
        if value is not None:
            yield format_pipe_line([key, value])
    if info.model and info.model.adapter:
        adapter = info.model.adapter
        targets = ",".join(adapter.targets) if adapter.targets else None
        yield format_pipe_line(["adapter", adapter.base, adapter.rank, adapter.alpha, targets])
    if info.pickle:
        for name in info.pickle.dangerous:
            yield format_pipe_line(["dangerous", name])


def _collect_facts(info: Info) -> dict[str, object]:
    facts: dict[str, object] = {"parameters": info.parameters}
    if model := info.model:
        facts |= {"architecture": model.architecture, "layers": model.layers, "quantization": model.quantization}
    if info.training:
        facts |= asdict(info.training)
    return facts
