"""Finds a checkpoint's token tables, and reads them for the rows that were never trained.

A table is read twice. The first few columns of every row tell where clusters may be, and those rows, read whole, tell
whether there are. Then every row is held against the clusters. `kernels/clusters.py` has the rules.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool import conventions
from ckptool.assembly.side_files import read_side_file
from ckptool.assembly.vocabulary import read_vocabulary
from ckptool.errors import CkptoolError
from ckptool.jobs.scan.notable_rows import NotableRows, count_rows
from ckptool.jobs.scan.row import ScanRow
from ckptool.kernels import clusters
from ckptool.kernels.casting import copy_as_float32
from ckptool.kernels.clusters import SKETCH_COLUMNS, Cluster, Matches, Scale
from ckptool.kernels.row_norms import RowRange
from ckptool.patterns import compile_lazily
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, Selection

ResultT = TypeVar("ResultT")

_TOKEN_TABLE = compile_lazily(
    r"embed_(tokens|in|out)|(word|tok|token|input)_?(embed|embd|emb\b)|lm_head"
    r"|(^|[./])(wte|shared|emb|embed|embeddings?)([./](weight|embeddings?)|$)|^output\.weight",
    re.IGNORECASE,
)
"""The names that frameworks give to a matrix with a row for each token."""
_NO_TOKEN_TABLE = compile_lazily(r"lora_|pos(ition)?_?emb|patch_emb|[._/](dense|transform)[./]", re.IGNORECASE)
_USUAL_INITIAL_STDS = (0.02, 1.0)
"""Those of transformers and of `torch.nn.Embedding`."""
_MIN_ROWS = 16
_MIN_COLUMNS = 8
"""With fewer rows or columns, rows lie close together by chance."""
_SAMPLE_RUNS = 32
_ROWS_PER_RUN = 16
_ROWS_PER_SKETCH = 64 * 1024
_VALUES_PER_BLOCK = 1024 * 1024


def search_token_tables(
    engine: Engine, key: str, checkpoint: Checkpoint, scan_rows: Sequence[ScanRow], *, is_selected: bool
) -> None:
    """Fill in `untrained` for the token tables among a checkpoint's rows. With `is_selected`, the user chose them."""
    matrices = [row for row in scan_rows if _is_weight_matrix(row)]
    if not matrices:
        return
    config = read_side_file(checkpoint.open_catalog, conventions.CONFIG_NAME, tolerated=(CkptoolError,)).content
    sections = [*conventions.list_sections(config), config]
    sizes = [section["vocab_size"] for section in sections if isinstance(section.get("vocab_size"), int)]
    tables = _find_tables(matrices, sizes)
    if not tables and is_selected and len(matrices) == 1:
        tables = [(matrices[0], 0)]
    stds = [section.get(name) for section in sections for name in ("initializer_range", "init_std")]
    initial_stds = sorted({*_USUAL_INITIAL_STDS, *(std for std in stds if isinstance(std, float) and std > 0)})

    searched: list[tuple[ScanRow, NotableRows]] = []
    for number, (row, axis) in enumerate(tables):
        assert row.name is not None and row.rows is not None
        # A file may have a tied table under four names.
        found = next((found for other, found in searched if replace(other, name=row.name) == row), None)
        if found is None:
            table = _Table(checkpoint[row.name], axis)
            with np.errstate(all="ignore"):
                untrained, caveat = _search(engine, f"{key}{number}", table, initial_stds)
            found = replace(row.rows, untrained=untrained, token_axis=axis, caveat=caveat)
            found.tokens = _name_tokens(checkpoint, row.name, table.tokens, untrained)
            searched.append((replace(row), found))
        row.rows = found


# Which tensors are token tables


def has_token_table_name(name: str) -> bool:
    return bool(_TOKEN_TABLE.search(name)) and not _NO_TOKEN_TABLE.search(name)


def _is_weight_matrix(row: ScanRow) -> bool:
    is_whole_matrix = len(row.shape or ()) == 2 and row.index is None
    return is_whole_matrix and row.role == "weight" and isinstance(row.min, float) and bool(row.rows) and not row.error


def _find_tables(matrices: list[ScanRow], vocabulary_sizes: list[int]) -> list[tuple[ScanRow, int]]:
    """Return the token tables, each with the axis that runs over the tokens."""
    tables = []
    unnamed = []
    sizes = set(vocabulary_sizes)
    for row in matrices:
        name, shape = row.name or "", row.shape or ()
        if has_token_table_name(name):
            axis = int(name.endswith("kernel"))  # Flax and Keras store a layer as [inputs, outputs].
            tables.append((row, axis))
            sizes.add(shape[axis])
        elif not _NO_TOKEN_TABLE.search(name):
            unnamed.append((row, shape))
    # ONNX gives an output layer a number for a name. Where many matrices have the size, it is that of a layer too.
    sized = [(row, shape.index(max(shape))) for row, shape in unnamed if min(shape) < max(shape) in sizes]
    if len(tables) + len(sized) > 2:
        sized = [(row, axis) for row, axis in sized if conventions.is_head(row.name or "")]
    return tables + sized


def _name_tokens(checkpoint: Checkpoint, name: str, count: int, untrained: list[RowRange]) -> list[str | None] | None:
    """Return the text of each untrained token, or None without a tokenizer that is of the table's size."""
    vocabulary = read_vocabulary(checkpoint.open_catalog, name) if untrained else {}
    if not count / 2 < len(vocabulary) < count * 1.1:
        return None
    return [vocabulary.get(token) for start, stop in untrained for token in range(start, stop)]


# The search of one table


def _search(engine: Engine, key: str, table: _Table, stds: list[float]) -> tuple[list[RowRange], str | None]:
    """Return the untrained rows, and the reason if others could be untrained and not show it."""
    sample = table.read_rows(_choose_sample(table.tokens))
    sample = sample[clusters.is_usable(sample)]
    scale = Scale(np.zeros(table.width, np.float32), 0.0)
    centres: list[Cluster] = []
    caveat = None
    if len(sample) < _MIN_ROWS or table.width < _MIN_COLUMNS:
        caveat, stds = "it is too small to show more than rows of zeros", []
    elif (scale := clusters.measure_scale(sample)).spread:
        centres = _find_clusters(engine, f"{key}.sketch", table, scale)
        centres = [cluster for cluster in centres if clusters.stands_out(cluster, sample, scale)]
    else:
        caveat = "most of its rows are nearly equal to their neighbours"

    units = table.plan_units(max(1, _VALUES_PER_BLOCK // table.width), table.width)
    all_matches = engine.fold_or_raise(f"{key}.match", _MatchFold(scale, centres, stds), units)
    untrained = [run for matches in all_matches for run in matches.clustered]
    for draws in zip(*(matches.draws for matches in all_matches), strict=True):
        drawn = [run for part in draws for run in part.rows]
        if count_rows(drawn) > table.tokens / 2:
            caveat = "most of its rows look as they were initialised"
        elif sum(part.near_misses for part in draws) <= count_rows(drawn) / 10:
            untrained += drawn
    return _unite(untrained), caveat


def _choose_sample(tokens: int) -> list[int]:
    """Return rows from all over a table, in a few runs, so that they take few reads."""
    starts = [tokens * run // _SAMPLE_RUNS for run in range(_SAMPLE_RUNS)]
    return sorted({row for start in starts for row in range(start, min(start + _ROWS_PER_RUN, tokens))})


def _find_clusters(engine: Engine, key: str, table: _Table, scale: Scale) -> list[Cluster]:
    sketches = engine.fold_or_raise(key, _SketchFold(), table.plan_units(_ROWS_PER_SKETCH, SKETCH_COLUMNS))
    mean = np.sum([sketch.column_sums for sketch in sketches], axis=0) / table.tokens
    at_mean = clusters.find_cluster_at_mean(table.read_rows([table.tokens - 1])[0], mean, scale.spread)
    found = [at_mean] if at_mean else []
    for group in (group for sketch in sketches for group in sketch.groups):
        [seed] = table.read_rows(group[:1])
        if np.isfinite(seed).all() and all(np.linalg.norm(seed - centre) > reach for centre, reach in found):
            others = table.read_rows(sorted(group[1:]))
            if cluster := clusters.find_cluster(np.vstack([seed, others[clusters.is_usable(others)]]), scale.spread):
                found.append(cluster)
    return found


def _unite(ranges: Iterable[RowRange]) -> list[RowRange]:
    united: list[RowRange] = []
    for start, stop in sorted(ranges):
        if united and start <= united[-1][1]:
            united[-1] = (united[-1][0], max(stop, united[-1][1]))
        else:
            united.append((start, stop))
    return united


class _Table:
    """A token table as a `Readable`, with a row for each token. A work unit is one block, of whole rows."""

    def __init__(self, tensor: Tensor, token_axis: int) -> None:
        self._tensor = tensor
        self._axis_step = -1 if token_axis else 1
        self.tokens, self.width = tensor.shape[:: self._axis_step]

    def plan_units(self, rows_per_unit: int, columns: int) -> list[WorkUnit]:
        units = []
        for start in range(0, self.tokens, rows_per_unit):
            region = (range(start, min(start + rows_per_unit, self.tokens)), range(min(columns, self.width)))
            units.append(WorkUnit(self, self._tensor.name, Selection(region, (len(region[0]), len(region[1])))))
        return units

    def read_rows(self, rows: list[int]) -> Array:
        """Return a few rows, whose numbers ascend, as float32."""
        runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), key=lambda pair: pair[1] - pair[0])]
        parts = [self._read((range(run[0], run[-1] + 1), range(self.width))) for run in runs]
        return copy_as_float32(np.concatenate(parts))

    def _read(self, region: Region) -> Array:
        selection = self._select_stored(region)
        values, _ = self._tensor.read_block(selection, selection.region, False)
        is_multiplied_as_stored = values.dtype.name in ("float16", "bfloat16")
        dtype = values.dtype if is_multiplied_as_stored else np.float32
        return np.require(values.T if self._axis_step < 0 else values, dtype, ["C", "A"])

    def _select_stored(self, region: Region) -> Selection:
        return self._tensor.select(tuple(slice(axis.start, axis.stop) for axis in region[:: self._axis_step]))

    @property
    def stores(self) -> Sequence[Store]:
        return self._tensor.stores

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        if first == 0:
            stored = next(self._tensor.iter_blocks(self._select_stored(selection.region), order, block_bytes))
            yield Block(selection.region, self._tensor.estimate_bytes(selection.size), True, stored.sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        return ()

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        return self._read(region), ()

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return ()  # The statistics have checked them.


class _TableFold(Fold[ResultT, ResultT]):
    """The base of a fold over a `_Table`, whose `measure` gives the result of a unit."""

    counts_as_progress = False
    keeps_values = False

    def measure(self, rows: Array, first_row: int) -> ResultT:
        raise NotImplementedError

    def transform(self, records: list[Record]) -> list[ResultT]:
        with np.errstate(all="ignore"):
            return [self.measure(record.value, record.region[0].start) for record in records]

    def merge(self, partial: ResultT | None, record: Record) -> ResultT:
        result: ResultT = record.value
        return result

    def finish(self, work: int, partial: ResultT) -> ResultT:
        return partial


class _Sketch(Struct, frozen=True, gc=False):
    """What the first columns of some rows show."""

    groups: list[list[int]]
    column_sums: list[float]


class _SketchFold(_TableFold[_Sketch]):
    partial_type = result_type = _Sketch

    def measure(self, rows: Array, first_row: int) -> _Sketch:
        rows = copy_as_float32(rows)
        groups = [[first_row + row for row in group] for group in clusters.propose_groups(rows)]
        return _Sketch(groups, rows.sum(axis=0, dtype=np.float64).tolist())


class _MatchFold(_TableFold[Matches]):
    partial_type = result_type = Matches

    def __init__(self, scale: Scale, centres: list[Cluster], initial_stds: list[float]) -> None:
        self._scale = scale
        self._centres = centres
        self._initial_stds = initial_stds

    def measure(self, rows: Array, first_row: int) -> Matches:
        return clusters.match_rows(rows, first_row, self._scale, self._centres, self._initial_stds)
