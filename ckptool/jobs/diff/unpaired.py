"""Finds the tensors of a conversion that need no partner, and gives each its reason as `excused`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from ckptool.conventions import is_embedding, is_head
from ckptool.errors import skipping_bad_input
from ckptool.jobs.diff.comparing import compare_all
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.keys import list_ties
from ckptool.jobs.diff.pairing import PairedNames
from ckptool.jobs.diff.rounding import is_within_rounding
from ckptool.jobs.diff.row import DiffRow
from ckptool.kernels.comparison import Difference
from ckptool.patterns import compile_lazily
from ckptool.pipeline.engine import Engine
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import DTYPES, Array
from ckptool.tensors.layouts import SAME, swap_last_axes
from ckptool.tensors.selection import select_all

_LEARNED_BUFFER = compile_lazily(
    r"(running|moving)_(mean|var|variance)\b|batch_stats[./]|e_score_correction_bias$|codebook\.embed$|layer_scalar$"
    r"|batch_normalization(_\d+)?/vars/\d$|/ReadVariableOp(_\d+)?/resource$"
)
"""Training sets these buffers, and the model computes with them, so they count as weights."""
_NAME_OF_OPERATION = compile_lazily(r"[a-z_]+(_\d+)?|/.*_output_\d+")
_CONSTANT_NODE = compile_lazily(r"/.*Constant(_\d+)?_output_0")
_MASK_EMBEDDING = compile_lazily(r"(^|\.)(mask_token|masked_spec_embed)$")
"""Pre-training puts this in place of the inputs that it hides. A graph for inference hides none."""
_POOLER = compile_lazily(r"(^|\.)(pooler(\.dense)?|cls\.seq_relationship)\.(weight|bias)$")
"""The pooler, and the head by which pre-training told from its output whether one sentence follows another."""
_CLASSIFIER = compile_lazily(r"(^|\.)classifier\.")
_MASKED_TOKEN_HEAD = compile_lazily(r"(cls\.predictions|lm_head|vocab_(transform|layer_norm|projector)|decoder)\.")
_TABLE_OF_CONSTANT_IDS = compile_lazily(r"(type|segment|pos|position)_emb|embed_positions|wpe|relative_\w+_bias")
_MAX_VALUES_OF_LOOKUP = 1 << 24
_MAX_VALUES_OF_VECTOR = 1 << 20
_GGUF_TABLES = ("token_embd.weight", "output.weight")
_CORNER_VALUES = 16

_Twins: TypeAlias = dict[tuple[int, int], list[tuple[Tensor, Tensor]]]
"""Paired tensors, each with its partner, by their side (0 for A) and by the size of either."""


def excuse_unpaired(engine: Engine, names: PairedNames, rows: Sequence[DiffRow]) -> None:
    """Set `excused` in the rows without a partner that a right conversion may leave out or add."""
    weights = []
    for row in rows:
        if row.status not in ("only_a", "only_b") or row.excused or row.name is None:
            continue
        if row.layout == "part":  # What is left of a fused tensor needs a partner. Padding has the role of a buffer.
            row.excused = "padding" if row.role == "buffer" else None
        elif row.role in ("optimizer", "trainer") or _is_unused_mask_embedding(names, row):
            row.excused = "training"
        elif (
            (row.role == "buffer" and not _LEARNED_BUFFER.search(row.name))
            or _is_folded_constant(names, row)
            or _is_bias_of_zeros(names, row)
        ):
            row.excused = "buffer"
        elif _POOLER.search(row.name) and _leaves_pooler_out(names, row):
            row.excused = "pooler"
        elif _MASKED_TOKEN_HEAD.match(row.name) and _is_encoder_of_llama_cpp(names, row):
            row.excused = "head"
        else:
            weights.append(row)
    if weights:
        _excuse_copies(engine, names, weights)
        _excuse_lookups(names, rows)
        _excuse_untrained(names, [row for row in weights if not row.excused])


def _excuse_untrained(names: PairedNames, rows: list[DiffRow]) -> None:
    """Excuse the last weights if all are vectors of zeros or of ones, and both sides have the same.

    Nothing says which norm or bias of a new model is which, but any choice would give the same model.
    """
    vectors: list[Counter[tuple[int, bool]]] = [Counter(), Counter()]
    for row in rows:
        side = int(row.status == "only_b")
        if not (vector := _describe_untrained(names.look_up(str(row.name))[side])):
            return
        vectors[side][vector] += 1
    if vectors[0] == vectors[1]:
        for row in rows:
            row.excused = "untrained"


def _describe_untrained(tensor: object) -> tuple[int, bool] | None:
    """Return the length of a vector of zeros or of ones, and whether they are ones. Anything else gives None."""
    # A stack of one layer is a vector too.
    if isinstance(tensor, Tensor) and 0 < tensor.size <= _MAX_VALUES_OF_VECTOR and tensor.size in tensor.shape:
        with skipping_bad_input():
            values = tensor.read().ravel()
            if values[0] in (0, 1) and (values == values[0]).all():
                return tensor.size, bool(values[0])
    return None


def _is_folded_constant(names: PairedNames, row: DiffRow) -> bool:
    """Return whether ONNX's exporter has made a tensor up, such as a mask, or the zeros for a norm without a bias."""
    checkpoint, shape = (names.a, row.shape_a) if row.status == "only_a" else (names.b, row.shape_b)
    pattern = _NAME_OF_OPERATION if len(shape or ()) > 2 else _CONSTANT_NODE
    return checkpoint.format == "onnx" and bool(pattern.fullmatch(str(row.name)))


def _is_unused_mask_embedding(names: PairedNames, row: DiffRow) -> bool:
    other = names.b if row.status == "only_a" else names.a
    return other.format == "onnx" and bool(_MASK_EMBEDDING.search(str(row.name)))


def _is_bias_of_zeros(names: PairedNames, row: DiffRow) -> bool:
    """Return whether a tensor is such a bias as TFLite's converter gives a convolution, or takes from a dense layer."""
    if "tflite" in (names.a.format, names.b.format):
        tensor = names.look_up(str(row.name))[row.status == "only_b"]
        with skipping_bad_input():
            return isinstance(tensor, Tensor) and tensor.ndim == 1 and not tensor.read().any()
    return False


def _leaves_pooler_out(names: PairedNames, row: DiffRow) -> bool:
    """Return whether the other side is an export of a BERT without its pooler, which only a classifier would use."""
    other = names.b if row.status == "only_a" else names.a
    if other.format not in ("onnx", "gguf") or any(map(_CLASSIFIER.search, names)):
        return False
    return all(None in names.look_up(name) for name in names if _POOLER.search(name))


def _is_encoder_of_llama_cpp(names: PairedNames, row: DiffRow) -> bool:
    """Return whether the other side is a BERT for llama.cpp, which cannot predict masked tokens."""
    other = names.b if row.status == "only_a" else names.a
    return other.format == "gguf" and "bert" in str(other.metadata.get("general.architecture"))


def _excuse_lookups(names: PairedNames, rows: Sequence[DiffRow]) -> None:
    """Excuse each embedding of which an ONNX file holds only the rows for constant ids, and the tensor of those.

    The exporter does so with token types and positions. Tokens that are constant would be a mistake.
    """
    side = int(names.b.format == "onnx")
    if (names.a, names.b)[side].format != "onnx":
        return
    unpaired: list[list[tuple[DiffRow, Tensor]]] = [[], []]
    for row in rows:
        if row.status in ("only_a", "only_b") and row.layout != "part":
            own_side = int(row.status == "only_b")
            tensor = names.look_up(str(row.name))[own_side]
            if isinstance(tensor, Tensor) and tensor.ndim >= 2 and 0 < tensor.size <= _MAX_VALUES_OF_LOOKUP:
                unpaired[own_side].append((row, tensor))
    for row, table in unpaired[1 - side]:
        if row.excused or table.ndim != 2 or not _TABLE_OF_CONSTANT_IDS.search(table.name):
            continue
        for output_row, output in unpaired[side]:
            with skipping_bad_input():
                # A bias of attention has its heads before the axes of the queries and the keys.
                axes = [axis for axis in (-1, -3) if -axis <= output.ndim and output.shape[axis] == table.shape[1]]
                if any(_has_only_rows_of(output.read().swapaxes(axis, -1), table.read()) for axis in axes):
                    row.excused = output_row.excused = "lookup"


def _has_only_rows_of(output: Array, table: Array) -> bool:
    if output.dtype.kind not in "fV" or not output.any():  # A mask of zeros is no proof.
        return False
    known = {line.tobytes() for line in table.astype(output.dtype)}
    return all(line.tobytes() in known for line in output.reshape(-1, table.shape[1]))


def _excuse_copies(engine: Engine, names: PairedNames, rows: list[DiffRow]) -> None:
    """Excuse the weights whose storage, or all of whose values, are those of a tensor that has a partner."""
    if names.stored_names_a.keys().isdisjoint(names.stored_names_b):
        return
    sizes = {tensor.size for row in rows for tensor in names.look_up(str(row.name)) if isinstance(tensor, Tensor)}
    paired, tables = _find_twins(names, sizes)
    ties = [{name: tie for tie in list_ties(checkpoint) for name in tie} for checkpoint in (names.a, names.b)]
    corners = _Corners()
    trials: list[tuple[DiffRow, Comparison]] = []
    for row in rows:
        side = 0 if row.status == "only_a" else 1
        tensor = names.look_up(str(row.name))[side]
        if not isinstance(tensor, Tensor):
            continue
        twins = paired[side, tensor.size]
        if (tie := ties[side].get(tensor.name)) and any(twin.name in tie for twin, _ in twins):
            row.excused = "tied"
            continue
        if tensor.ndim == 2:
            candidates = twins if _is_token_table(tensor) else tables[side, tensor.size]
            trials += [(row, comparison) for comparison in _iter_token_tables(tensor, candidates)]
        own_format, other_format = (names.b.format, names.a.format) if side else (names.a.format, names.b.format)
        # A quantizer stores a weight again, under a longer name, for each node that needs it in another form.
        if tensor.dtype not in DTYPES and own_format == "onnx":
            originals = [partner for twin, partner in twins if tensor.name.startswith(twin.name)]
            trials += [(row, comparison) for original in originals for comparison in _iter_layouts(original, tensor)]
        # Elsewhere two equal norms are two weights. The converters to ONNX and TFLite store them once.
        if other_format in ("onnx", "tflite"):
            alike = (twin for twin, _ in twins if twin.shape == tensor.shape and corners.are_equal(tensor, twin))
            trials += [(row, Comparison(twin, tensor, SAME, select_all(tensor.shape))) for twin in alike]
    results = compare_all(
        engine, [trial for _, trial in trials], key="copies", counts_as_progress=False, with_stretches=True
    )
    for (row, comparison), result in zip(trials, results, strict=True):
        if isinstance(result, Difference) and (not result.changed or is_within_rounding(comparison, result)):
            row.excused = "tied"


def _find_twins(names: PairedNames, sizes: set[int]) -> tuple[_Twins, _Twins]:
    """Return all the pairs that have one of these sizes, and those of them in which either is a token table."""
    common = names.stored_names_a.keys() & names.stored_names_b.keys()
    paired: _Twins = defaultdict(list)
    tables: _Twins = defaultdict(list)
    for name in (alias for whole in names for alias in names.list_aliases(whole) if alias in common):
        a, b = names.look_up(name)
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            continue
        for size in {a.size, b.size} & sizes:
            paired[0, size].append((a, b))
            paired[1, size].append((b, a))
            if _is_token_table(a) or _is_token_table(b):
                tables[0, size].append((a, b))
                tables[1, size].append((b, a))
    return paired, tables


def _iter_layouts(original: Tensor, copy: Tensor) -> Iterator[Comparison]:
    """Yield a comparison for each way in which `copy` may hold `original`: as it is, or transposed."""
    if original.shape == copy.shape:
        yield Comparison(original, copy, SAME, select_all(copy.shape))
    if copy.ndim == 2 and original.shape == copy.shape[::-1]:
        yield Comparison(original, copy, swap_last_axes(original.shape), select_all(copy.shape))


def _iter_token_tables(tensor: Tensor, twins: list[tuple[Tensor, Tensor]]) -> Iterator[Comparison]:
    """Yield the comparisons that would show a head or an embedding to be a copy of the other."""
    for twin, partner in twins:
        # A head and an embedding may be quantized to different types, so the twin's partner is tried too.
        for original in (twin, partner):
            yield from islice(_iter_layouts(original, tensor), 1)  # A square one is not tried transposed.
            if twin.dtype == tensor.dtype:
                break


def _is_token_table(tensor: Tensor) -> bool:
    return is_head(tensor.name) or is_embedding(tensor.name) or tensor.name in _GGUF_TABLES


class _Corners:
    """The first few values of tensors, each read once, which rule out most candidates."""

    def __init__(self) -> None:
        self._corners: dict[int, bytes | None] = {}

    def are_equal(self, one: Tensor, other: Tensor) -> bool:
        return self._read(one) == self._read(other) is not None

    def _read(self, tensor: Tensor) -> bytes | None:
        key = id(tensor.entry)
        if key not in self._corners:
            self._corners[key] = None
            with skipping_bad_input():  # A tensor that cannot be read is no proof of anything.
                self._corners[key] = tensor.read(tuple(slice(_CORNER_VALUES) for _ in tensor.shape)).tobytes()
        return self._corners[key]
