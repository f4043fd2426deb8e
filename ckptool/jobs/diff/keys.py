"""`diff` with `keys=True`, which says why A would not load into B, and what would mend that. No value is read.

`rule_search.py` finds the renames. A weight that B has no place for is never left out of the proposed export: the
file would then load, as part of a model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import filterfalse, islice

from ckptool.conventions import has_conv1d_name, is_derived_buffer, is_embedding, is_head
from ckptool.errors import MissingError, group_errors, join_abridged, redact
from ckptool.jobs.command_lines import format_command
from ckptool.jobs.diff.pairing import Pair, PairedNames, fail_row, line_up
from ckptool.jobs.diff.row import DiffRow, RowOrFailure, could_match_much, judge_keys, make_row_without_tensor
from ckptool.jobs.diff.rule_search import RuleSearch, is_resized, is_transposed
from ckptool.jobs.model_copies import find_model_copies, is_named_as_copy
from ckptool.jobs.renaming import Renames
from ckptool.jobs.report import Report, list_errors
from ckptool.jobs.warnings import drop_reported, list_damage, warn_of_unused_excludes
from ckptool.notes import Note
from ckptool.patterns import compile_lazily
from ckptool.reader.cache import InMemoryCheckpoint
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.tensors.names import glob_matcher, is_glob
from ckptool.text import format_count, format_shape, quote_for_shell

_OUTPUT = "mended.safetensors"
_MAX_GUESSED_TIES = 1000
_FEW_GLOBS = 3
_MAX_GLOBS = 64
_ADAPTER_WEIGHT = compile_lazily(r"\.lora_(A|B|embedding_A|embedding_B)\b")
_SEPARATOR = compile_lazily(r"[./]")


def compare_keys(names: PairedNames, selectors: Selectors) -> Report[DiffRow]:
    """Return a row for each selected name, with the causes of the differences as the report's row notes."""
    names.a.tell_notes()
    names.b.tell_notes()
    rows = _list_rows(names, selectors)
    warn_of_unused_excludes(selectors.exclude, names)
    for checkpoint in (names.a, names.b):
        # To have no values, as on the meta device, is no damage.
        if not isinstance(checkpoint, InMemoryCheckpoint) and (damage := list_damage(checkpoint)):
            rows += map(make_row_without_tensor, group_errors(drop_reported(damage, list_errors(rows))))
    report: Report[DiffRow] = Report(rows)
    report.outcome = judge_keys(report)
    if diagnosis := _diagnose(report, names, selectors):
        report.renames = diagnosis.renames
        report.add_row_notes([Note(cause, is_warning=False) for cause in diagnosis.iter_causes()])
        if not isinstance(names.a, InMemoryCheckpoint) and (flags := diagnosis.list_export_flags()):
            report.command = redact(format_command("export", names.a.source, [_OUTPUT], flags))
    return report


def add_hints(report: Report[DiffRow], names: PairedNames, selectors: Selectors) -> None:
    """Give the report of a plain `diff` the notes that say how more of its tensors could be compared."""
    diagnosis = _diagnose(report, names, selectors)
    options = []
    is_lined_up = False
    if diagnosis:
        report.renames = diagnosis.renames
        options += [f"`rename=` {quote_for_shell(rule.text)}" for rule in diagnosis.rules]
        if diagnosis.transposed and not names.transposed:
            globs = _cover(diagnosis.transposed, diagnosis.shapes) or []
            options += [f"`transpose=` {quote_for_shell(glob)}" for glob in globs]
        has_unpaired = diagnosis.missing and diagnosis.unexpected
        is_lined_up = not (has_unpaired or diagnosis.misshapen or diagnosis.squares)
    if not (options and is_lined_up) and could_match_much(report):
        report.notes.append("many tensors do not line up; to pair those of a converted model, add `match=True`")
    if options:
        report.notes.append(f"to line up more of the tensors, add {' '.join(options)}")


def _list_rows(names: PairedNames, selectors: Selectors) -> list[RowOrFailure]:
    """Return the rows. Most come straight from the catalogs, since making a `Tensor` for each is slow."""
    catalog_a, catalog_b = names.a.catalog(), names.b.catalog()
    entries_a, entries_b = catalog_a.entries, catalog_b.entries
    roles_a, roles_b = catalog_a.other_roles, catalog_b.other_roles
    is_damaged = any(catalog.lost or catalog.listing_error for catalog in (catalog_a, catalog_b))
    rows: list[RowOrFailure] = []
    for name, index in selectors.match(names):
        if index is not None or is_damaged or name in names.transposed:
            item = line_up(names, name, index)
            rows.append(item.row if isinstance(item, Pair) else item)
            continue
        stored = names.stored_names_a.get(name)
        b = entries_b.get(name)
        if stored is None:
            b = entries_b[name]
            rows.append(DiffRow(name, "only_b", None, b.dtype, None, b.shape, role=roles_b.get(name, "weight")))
            continue
        a = entries_a[stored]
        if b is None:
            rows.append(DiffRow(name, "only_a", a.dtype, None, a.shape, None, role=roles_a.get(stored, "weight")))
            continue
        row = DiffRow(name, "same", a.dtype, b.dtype, a.shape, b.shape, role=roles_b.get(name, "weight"))
        rows.append(row)
        if a.shape != b.shape:
            row.status = "shape"
            for entry in (a, b):
                if isinstance(entry.error, MissingError) and entry.nbytes is None:  # A lazy module has no shapes yet.
                    rows[-1] = fail_row(row, entry.error.for_tensor(name))
    return rows


def _diagnose(rows: list[DiffRow], names: PairedNames, selectors: Selectors) -> _Diagnosis | None:
    """Return why the rows differ in name or shape, unless none does, or damage or a slice may be the cause."""
    if any(side.lost or side.listing_error for side in (names.a, names.b)):
        return None
    if not any(row.status in ("only_a", "only_b", "shape") for row in rows):
        return None
    if any(row.index or (row.error and row.shape_a != row.shape_b) for row in rows):
        return None
    return _Diagnosis(names, {str(row.name) for row in rows} if selectors.is_narrowed else None)


class _Diagnosis:
    """The rules that line A up with B, and the differences that they leave. Its names are those after the rules."""

    def __init__(self, names: PairedNames, selected: set[str] | None) -> None:
        self._names = names
        self._catalog_a = names.a.catalog()
        self._shapes_b = names.list_shapes_b()
        self._ties = list_ties(names.b)
        given_shapes = names.list_shapes_a()
        for name in names.transposed:
            *leading, rows, columns = given_shapes[name]
            given_shapes[name] = (*leading, columns, rows)
        # A selection is written for one side's names. Where it has none of a side's, the rules decide what it means.
        selects_a = selected is not None and not selected.isdisjoint(given_shapes)
        selects_b = selected is not None and not selected.isdisjoint(self._shapes_b)
        left_out = given_shapes.keys() - selected if selected and selects_a else set()
        training = {name for name, role in self._catalog_a.other_roles.items() if role in ("optimizer", "trainer")}
        bystanders = left_out | {name for name, stored in names.stored_names_a.items() if stored in training}

        search = RuleSearch(given_shapes, self._shapes_b, bystanders, self._ties)
        search.run()
        self.rules = search.rules
        self.renames = [*names.renames.rules, *(rule.text for rule in self.rules)] if self.rules else []
        self._contested = search.contested
        self._given_names = search.original_names
        wanted_b: Collection[str] = self._shapes_b
        if selected is not None:
            wanted_b = selected if selects_b else wanted_b
            self._given_names = {
                name: given
                for name, given in self._given_names.items()
                if given not in left_out and (name in wanted_b if name in self._shapes_b else selects_a)
            }
        self.shapes = {name: given_shapes[given] for name, given in self._given_names.items()}
        """The selected tensors of A."""
        self.missing = [name for name in self._shapes_b if name not in self.shapes and name in wanted_b]
        if selected is not None and not selects_b:
            self.missing = []
        self._sort_differences(training)

    def _sort_differences(self, training: set[str]) -> None:
        self.transposed: list[str] = []
        self.misshapen: list[str] = []
        self.unexpected: list[str] = []
        self._spare: dict[str, list[str]] = defaultdict(list)
        """The tensors of A that can safely be left out, by the reason."""
        ties_a = {name: tie for tie in list_ties(self._names.a) for name in tie}
        paired = {self._find_stored(name) for name in self.shapes if name in self._shapes_b} if ties_a else set()
        for name, shape in self.shapes.items():
            shape_b = self._shapes_b.get(name)
            if shape == shape_b:
                continue
            if shape_b is not None:
                (self.transposed if is_transposed(shape, shape_b) else self.misshapen).append(name)
            elif (stored := self._find_stored(name)) in training:
                self._spare["the state of the optimizer or the trainer"].append(name)
            elif self._catalog_a.other_roles.get(stored) == "buffer" and is_derived_buffer(name):
                self._spare["buffers that B does not keep"].append(name)
            elif stored in ties_a and is_head(name) and not paired.isdisjoint(ties_a[stored]):
                self._spare["a second name for a tied weight"].append(name)
            else:
                self.unexpected.append(name)
        if len(self.missing) < len(self.unexpected) and any(map(is_named_as_copy, self.unexpected)):
            self._set_copies_aside(training)
        self.squares: list[str] = []
        """The square matrices that may be transposed as others are."""
        if self.transposed:
            is_conv1d = any(map(_is_conv1d_weight, self.transposed))
            for name, shape in self.shapes.items():
                is_square = len(shape) == 2 and shape[0] == shape[1] > 1 and self._shapes_b.get(name) == shape
                if is_square and self._given_names[name] not in self._names.transposed:
                    (self.transposed if is_conv1d and _is_conv1d_weight(name) else self.squares).append(name)

    def _set_copies_aside(self, training: set[str]) -> None:
        weights = {name: entry for name, entry in self._catalog_a.entries.items() if name not in training}
        copied = {name for copy in find_model_copies(weights).values() for name in copy}
        if spare := [name for name in self.unexpected if self._find_stored(name) in copied]:
            self._spare["a second copy of the model, such as an EMA"] = spare
            self.unexpected = [name for name in self.unexpected if self._find_stored(name) not in copied]

    def _find_stored(self, name: str) -> str:
        return self._names.stored_names_a[self._given_names[name]]

    def iter_causes(self) -> Iterator[str]:
        """Yield a sentence for each cause: first those that an export mends, and then the others."""
        yield from (rule.cause for rule in self.rules)
        for reason, spare in self._spare.items():
            yield f"A has {reason}, which can be left out: {_name_some(spare)}"
        if self.transposed:
            yield f"transposed in A: {_name_some(self.transposed)}"
        if self.squares:
            yield (
                f"shapes cannot tell whether square weights are transposed too, but `match=True` can: "
                f"{_name_some(self.squares)}"
            )
        yield from self._iter_causes_of_shapes()
        yield from self._iter_causes_of_missing()
        if adapter := list(filter(_ADAPTER_WEIGHT.search, self.unexpected)):
            yield f"no rename can merge A's LoRA weights, without which it is the base model: {_name_some(adapter)}"
        if others := list(filterfalse(_ADAPTER_WEIGHT.search, self.unexpected)):
            advice = "" if self.missing else ". If B is right without them, leave them out with `exclude=`"
            yield f"no rename is known to give these a place in B: {_name_some(others)}{advice}"
        if self._contested and self.missing and self.unexpected:
            rivals = join_abridged([f'"{name}"' for name in self._contested[1:]], 2)
            yield f'shapes cannot tell "{self._contested[0]}" from {rivals}; `match=True` pairs tensors by their values'

    def _iter_causes_of_shapes(self) -> Iterator[str]:
        resized = defaultdict(list)
        others = []
        for name in self.misshapen:
            shape_a, shape_b = self.shapes[name], self._shapes_b[name]
            if is_resized(shape_a, shape_b) and shape_a[0] != shape_b[0]:
                resized[shape_a[0], shape_b[0]].append(name)
            else:
                others.append(name)
        if others or len(resized) > 2:  # The model has another width, and not just another vocabulary or head.
            first = self.misshapen[0]
            shapes = f"{format_shape(self.shapes[first])} for {format_shape(self._shapes_b[first])}"
            yield f"no rename can mend other shapes, such as {shapes}: {_name_some(self.misshapen)}"
            return
        for (rows_a, rows_b), names in resized.items():
            yield (
                f"resized, with {format_count(rows_a, 'row')} in A and {rows_b:,} in B, which no rename can mend: "
                f"{_name_some(names)}. Give the model A's size before loading"
            )

    def _iter_causes_of_missing(self) -> Iterator[str]:
        loaded_tie = {name: min(loaded) for tie in self._ties if (loaded := tie & self.shapes.keys()) for name in tie}
        roles = self._names.b.catalog().other_roles
        counters, buffers, others = [], [], []
        # A live model shows its ties, and a file need not.
        may_guess = len(self.missing) <= _MAX_GUESSED_TIES and not isinstance(self._names.b, InMemoryCheckpoint)
        for name in self.missing:
            if twin := loaded_tie.get(name):
                yield (
                    f'"{name}" is tied to "{twin}", and saved once. No rename can mend that, but it loads rightly with '
                    "strict=False"
                )
            elif may_guess and (twin := self._guess_twin(name)):
                yield (
                    f'"{name}" may be tied to "{twin}", and saved once. No rename can mend that: load with '
                    "strict=False, and tie them"
                )
            elif name.rpartition(".")[2] == "num_batches_tracked":
                counters.append(name)
            elif roles.get(name) == "buffer" and is_derived_buffer(name):
                buffers.append(name)
            else:
                others.append(name)
        if counters:
            yield (
                f"A lacks BatchNorm's counters: {_name_some(counters)}. No rename can mend that, but torch fills them "
                "in when it is given a plain dict"
            )
        if buffers:
            yield (
                f"A lacks buffers that the model makes itself: {_name_some(buffers)}. No rename can mend that, but it "
                "loads rightly with strict=False"
            )
        if others:
            yield f"no rename is known to supply these, which would keep their initial values: {_name_some(others)}"

    def _guess_twin(self, name: str) -> str | None:
        """Return the tensor of A to which transformers would tie a missing one."""
        if not (is_head(name) or is_embedding(name)):
            return None
        alike = (other for other, shape in self.shapes.items() if shape == self._shapes_b[name])
        return next((each for each in alike if each in self._shapes_b and (is_head(each) or is_embedding(each))), None)

    def list_export_flags(self) -> list[str] | None:
        """Return the flags of the export that mends what it can, or None if it would mend nothing."""
        spare = {name for names in self._spare.values() for name in names}
        if not (self.rules or spare or self.transposed):
            return None
        kept = [name for name in self.shapes if name not in spare]
        # An export selects by the stored names, and transposes by the new ones.
        kept_stored = list(map(self._find_stored, kept))
        flags = _list_selection_flags(kept_stored, self._names.a)
        swapped = set(self.transposed)
        if self._names.transposed:
            swapped ^= {name for name in kept if self._given_names[name] in self._names.transposed}
        transposes = _cover(sorted(swapped), kept)
        if not kept or flags is None or transposes is None:
            return None
        rules = [*self._names.renames.rules, *(rule.text for rule in self.rules)]
        if flags or self._names.renames.rules:  # An export refuses a rule that has nothing to apply to.
            rules = Renames(rules).list_used(kept_stored)
        for flag, values in (("--rename", rules), ("--transpose", transposes)):
            flags += [word for value in values for word in (flag, value)]
        return flags


def list_ties(checkpoint: Checkpoint) -> list[set[str]]:
    """Return the names of each tensor that has several. The parts of one flat storage are not tied."""
    groups: dict[Hashable, set[str]] = defaultdict(set)
    for name, entry in checkpoint.catalog().entries.items():
        if entry.storage is not None:
            groups[entry.storage, entry.shape, tuple(piece.position for piece in entry.pieces)].add(name)
    return [group for group in groups.values() if len(group) > 1]


def _is_conv1d_weight(name: str) -> bool:
    return name.endswith(".weight") and has_conv1d_name(name.removesuffix(".weight"))


def _name_some(names: list[str]) -> str:
    return join_abridged([f'"{name}"' for name in names], 2)


def _list_selection_flags(kept: list[str], checkpoint: Checkpoint) -> list[str] | None:
    """Return a few flags that select just the `kept` tensors, or None if no globs do."""
    entries = checkpoint.catalog().entries
    if len(kept) == len(entries):
        return []
    flag, globs = "--exclude", _cover(sorted(entries.keys() - kept), entries)
    if globs is None or len(globs) > _FEW_GLOBS:
        selecting = _cover(kept, entries)
        if selecting and (globs is None or len(selecting) < len(globs)):
            flag, globs = "--select", selecting
    return None if globs is None else [word for glob in globs for word in (flag, glob)]


def _cover(wanted: list[str], names: Iterable[str]) -> list[str] | None:
    """Return a few globs that match the `wanted` names and no other of `names`, or None if there are none."""
    if not wanted:
        return []
    others = set(names).difference(wanted)
    text = "\n".join(["", *others, ""])
    globs: list[str] = []
    while wanted:
        best: tuple[str, list[str]] | None = None
        is_plain = wanted[0].isprintable() and not is_glob(wanted[0])
        for candidate in _iter_globs(wanted[0], text):
            # Globs have no escapes, so a character that cannot be typed is left open.
            glob = "".join(character if character.isprintable() else "?" for character in candidate)
            matches = glob_matcher(glob)
            left = [name for name in wanted if not matches(name)]
            if (best is None or len(left) < len(best[1])) and (is_plain or not any(map(matches, others))):
                best = glob, left
        if best is None or len(globs) == _MAX_GLOBS:
            return None
        globs.append(best[0])
        wanted = best[1]
    return globs


def _iter_globs(name: str, other_names: str) -> Iterator[str]:
    """Yield a name, and globs for its shortest start and end that none of the lines of `other_names` has."""
    yield name
    cuts = [separator.start() for separator in _SEPARATOR.finditer(name)]
    yield from islice((f"{name[: cut + 1]}*" for cut in cuts if f"\n{name[: cut + 1]}" not in other_names), 1)
    yield from islice((f"*{name[cut:]}" for cut in reversed(cuts) if f"{name[cut:]}\n" not in other_names), 1)
