"""Brings the values of a state that an earlier ckptool saved up to the present version."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.roles import find_roles
from ckptool.errors import StateError
from ckptool.patterns import compile_lazily
from ckptool.pipeline import encoding
from ckptool.pipeline.encoding import Count, SavedError
from ckptool.pipeline.journal import FIRST_VERSION_KEY, Journal
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.reader.targets import Target
from ckptool.storage import urls
from ckptool.tables.table import Entry
from ckptool.tensors.selection import Shape

_NEWER_OPTIONS = ("roles", "rows", "transpose", "match", "folder", "model", "metadata", "no_metadata", "average")
"""The keys that a job's description or its selection has gained since the command was first released."""
_TORCHAO_CODES = (".qdata", ".int_data", ".float8_data")
_INPUT_KEYS = ("checkpoint", "checkpoints", "runs")
_RESULTS_KEY = compile_lazily(r"(?P<fold>.*)/results/(?P<first>\d+)")
_WRITTEN_KEY = compile_lazily(r"(read|export)/(mark|results/\d+)")
_KIND_CHANGES = ("overflowed", "infinities_made_nan", "nonfinite_made_finite")
_ROWS_KEY = compile_lazily(r"rows/(?P<number>\d+)")
_ERROR_KIND_OF_STATUS = {"corrupt": "CorruptError", "missing": "MissingError"}


class _ScanFigures(msgspec.Struct):
    """The figures that version 1 saved in the row of a tensor with finite real values."""

    count: Count
    nan: Count
    inf: Count
    min: int | float
    max: int | float
    mean: float
    std: float


def take_up_state(journal: Journal, targets: Iterable[Target]) -> None:
    """Have the journal read its state as one of the present version, and give `targets` the view that they had."""
    journal.migrate(_migrate)
    _forget_old_matching(journal)
    if journal.first_version < FIRST_VERSION_WITH_VALUES:
        for target in targets:
            target.default_to_stored()


def _forget_old_matching(journal: Journal) -> None:
    """Have a `diff --match` of an earlier version begin again with the same inputs.

    Its results are saved by the position of their pair, and it did not save which pairs those were.
    """
    is_old = journal.file is not None and journal.file.version < FIRST_VERSION_WITH_VALUES
    if is_old and (journal.load("job", dict[str, Any]) or {}).get("match"):
        for prefix in ("sample_", "ties", "compare", "checksums_"):
            journal.drop(prefix)
        notes.note("an earlier ckptool began this job and paired tensors in another way, so all are compared again")


def is_tensor_in_manifest(dtype: str) -> bool:
    """Return False for the Python objects of an npz file, which the manifests of ckptool 0.2 and before list."""
    return dtype != "object"


def is_manifest_of_stored_view(digests: Mapping[str, str | None]) -> bool:
    """Return whether a manifest lists the codes of pickled torchao weights, as 0.2 did despite `dequantize=True`."""
    return any(name.endswith(_TORCHAO_CODES) and digests.get(name.rpartition(".")[0], "") is None for name in digests)


def was_shown_as_stored(journal: Journal, catalog: Catalog) -> bool:
    """Return True for torchao's pickled weights in a job of an earlier version, whose `dequantize=True` passed them by.

    It refused them only if a `config.json` named their method.
    """
    if journal.first_version >= FIRST_VERSION_WITH_VALUES or catalog.quantization != "torchao":
        return False
    from ckptool.assembly.quantized.config import read_config

    return any(name.endswith(_TORCHAO_CODES) for name in catalog.stored_parts) and read_config(catalog).method is None


def _migrate(values: Mapping[str, bytes], version: int) -> dict[str, bytes]:
    """Return the values to add to a state of `version`, or to replace in it, that make it one of the present one."""
    changed = _migrate_from_version_1(values) if version == 1 else {}
    if version < FIRST_VERSION_WITH_VALUES and "job" in values:
        _refuse_changed_kinds(values)
        job = encoding.decode(values["job"], dict[str, Any])
        job |= {key: _name_stored_view(job[key]) for key in _INPUT_KEYS if key in job}
        changed |= {"job": encoding.encode(job), FIRST_VERSION_KEY: encoding.encode(version)}
    return changed


def _refuse_changed_kinds(values: Mapping[str, bytes]) -> None:
    """Raise if a cast has already written values that are wrong. Earlier versions only counted those, and went on."""
    for key, data in values.items():
        if _WRITTEN_KEY.fullmatch(key):
            saved: Any = encoding.decode(data, object)
            all_written = saved if isinstance(saved, list) else [saved["partial"] or {}]
            if any(written.get(change) for written in all_written for change in _KIND_CHANGES):
                raise StateError("an earlier ckptool began this job, and wrote values that its `dtype=` cannot hold")


def _name_stored_view(inputs: Any) -> Any:
    """Return the description of an input, or a list of them, with `dequantize` at its former default if it is unset."""
    if isinstance(inputs, list):
        return [_name_stored_view(one) for one in inputs]
    described = inputs if isinstance(inputs, dict) else {"path": inputs}
    return described | {"dequantize": described.get("dequantize", False)}


def _migrate_from_version_1(values: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the values to add to a state of version 1, or to replace in it, that make it one of version 2.

    Version 1 kept an error as its message, in the place of the result. Version 2 keeps it whole, under a key of its
    own. A migrated error has the old message as its cause, and so reads the same. Version 2 also saves
    a role in each row of a scan. A finished checkpoint is never opened again, so the names must tell the roles.
    The `l2` and `abs_max` of such a row follow from its other figures.
    """
    changed: dict[str, Any] = {}
    for key, data in values.items():
        if match := _RESULTS_KEY.fullmatch(key):
            results = encoding.decode(data, list[Any])
            errors = _take_errors_from_results(match["fold"], results)
            if errors:
                changed[key] = results
                changed[f"{match['fold']}/errors/{match['first']}"] = errors
        elif match := _ROWS_KEY.fullmatch(key):
            rows = encoding.decode(data, list[dict[str, Any]])
            if rows and "first_nonfinite" in rows[0]:
                changed[key] = _add_roles([_add_magnitudes(row) for row in rows])
            row_errors = [_error_from_message(row["error"], row.get("status")) for row in rows if row.get("error")]
            if row_errors:
                changed[f"row_errors/{match['number']}"] = row_errors
    return {key: encoding.encode(value) for key, value in changed.items()}


def _add_magnitudes(scan_row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with `l2` and `abs_max`. They are None for complex values, which `scan` then reads again."""
    if scan_row.get("min") is None:
        return scan_row | {"l2": None, "abs_max": None}
    from ckptool.kernels.moments import derive_l2_norm

    figures = encoding.decode(encoding.encode(scan_row), _ScanFigures)
    finite_count = max(0, figures.count - figures.nan - figures.inf)
    l2 = derive_l2_norm(finite_count, figures.mean, figures.std)
    return scan_row | {"l2": l2, "abs_max": max(abs(figures.min), abs(figures.max))}


def _add_roles(scan_rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    named_rows = [row for row in scan_rows if isinstance(row.get("name"), str)]
    shapes = {row["name"]: msgspec.convert(row.get("shape") or (), Shape) for row in named_rows}
    roles = find_roles({name: Entry("unknown", shape, pieces=()) for name, shape in shapes.items()})
    for row in named_rows:
        row["role"] = roles.get(row["name"], "weight")
    return scan_rows


def _take_errors_from_results(fold_key: str, results: list[Any]) -> list[SavedError]:
    """Replace each failure among a fold's `results` with None, and return the failures in order."""
    errors = []
    for position, result in enumerate(results):
        error = _find_error(fold_key, result)
        if error:
            errors.append(error)
            results[position] = None
    return errors


def _find_error(fold_key: str, result: Any) -> SavedError | None:
    if fold_key.endswith("/check"):  # In this fold of `verify`, a string is a digest.
        return _error_from_message(result.get("message"), result.get("status")) if isinstance(result, dict) else None
    if fold_key.endswith(".bundles") and result == []:
        return SavedError("CkptoolError", "a bundle of small tensors could not be read")
    return _error_from_message(result, status=None) if isinstance(result, str) else None


def _error_from_message(message: Any, status: Any) -> SavedError:
    return SavedError(_ERROR_KIND_OF_STATUS.get(str(status), "CkptoolError"), str(message))


def without_unused_options(job: dict[str, Any]) -> dict[str, Any]:
    """Return a job's description without the newer options that it does not use, since older states lack those."""
    job = {key: value for key, value in job.items() if value or key not in _NEWER_OPTIONS}
    if "selection" in job:
        job["selection"] = without_unused_options(job["selection"])
    return job


def is_same_argument(saved: Any, given: Any) -> bool:
    """Return whether an argument of a saved job is the one given now. Version 1 named some URLs in another way."""
    if isinstance(saved, list) and isinstance(given, list):
        return len(saved) == len(given) and all(is_same_argument(*pair) for pair in zip(saved, given, strict=True))
    if isinstance(saved, dict) and isinstance(given, dict):
        return saved.keys() == given.keys() and all(is_same_argument(saved[key], given[key]) for key in saved)
    if saved != given and isinstance(saved, str) and isinstance(given, str):
        return _adopt_saved_url(saved, given)
    return bool(saved == given)


def _adopt_saved_url(saved: str, given: str) -> bool:
    """Return whether `saved` is the HTTP URL `given` without its version, and if so have it requested as `given`.

    The fingerprints in the state tell whether it is still the same file.
    """
    label = r"(?<=://)(versionid|generation|snapshot)=[^/@]*@"
    unlabelled, labels = re.subn(label, "", given, count=1, flags=re.IGNORECASE)
    return bool(labels) and unlabelled == re.sub(r"(?<=://)query\d+@", "", saved) and urls.add_alias(saved, given)
