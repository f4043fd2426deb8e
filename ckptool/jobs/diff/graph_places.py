"""Finds the weights that a graph uses in each other's places.

PyTorch's exporter calls a weight that it has transposed or folded `onnx::MatMul_512`, so it pairs by value wherever it
lies. But the node that takes it is named after its module.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckptool.jobs.diff.pairing import PairedNames
from ckptool.jobs.diff.row import DiffRow


def mark_swapped_in_graph(names: PairedNames, rows: Sequence[DiffRow]) -> None:
    """Give an odd layout to each weight that is used in the module of another, which is out of its place too."""
    pairs = [row for row in rows if row.layout not in (None, "part") and row.name_b and row.name != row.name_b]
    for checkpoint, is_b in ((names.a, False), (names.b, True)):
        tables = checkpoint.catalog().tables if pairs else ()
        if modules := {name: module for table in tables for name, module in table.read_modules().items()}:
            row_of_name = {str(row.name if is_b else row.name_b): row for row in pairs}
            graph_names = {name: str(row.name_b if is_b else row.name) for name, row in row_of_name.items()}
            owners = {
                name: owner
                for name, owner in _iter_owners(graph_names, modules)
                if row_of_name[name].l2_a != row_of_name[owner].l2_a  # Equal weights are paired at random.
            }
            for name, owner in owners.items():
                if owner in owners:
                    row_of_name[name].odd_layout = f"out of order: the graph uses it in the place of {owner}"


def _iter_owners(graph_names: Mapping[str, str], modules: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each original weight with the one in whose module the graph uses it, where names show that."""
    by_ending = defaultdict(list)
    for name in graph_names:
        for ending in _list_endings(name):  # Either side may have a prefix that the other lacks.
            by_ending[ending].append(name)
    # `transformers` saves some modules under other names than they have in the graph. Their biases show which.
    by_bias = {graph_name: [name.removesuffix("bias") + "weight"] for name, graph_name in graph_names.items()}
    for name, graph_name in graph_names.items():
        if module := modules.get(graph_name):
            by_name = next(filter(None, map(by_ending.get, _list_endings(f"{module}.weight"))), [])
            owners = by_bias.get(f"{module}.bias", by_name)
            if len(owners) == 1 and owners[0] in graph_names:
                yield name, owners[0]


def _list_endings(name: str) -> list[str]:
    """Return a name without ever more of its first words, down to its last two."""
    words = name.split(".")
    return [".".join(words[start:]) for start in range(len(words) - 1)]
