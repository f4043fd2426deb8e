"""This module builds the table of an ONNX model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial

from ckptool.errors import CorruptError
from ckptool.formats.onnx.entries import EntryMaker
from ckptool.formats.onnx.external import ExternalData
from ckptool.formats.onnx.graph import ModelContents
from ckptool.formats.onnx.metadata import read_metadata
from ckptool.formats.onnx.roles import find_role
from ckptool.formats.onnx.tensors import StoredTensor
from ckptool.storage.files import File
from ckptool.tables.table import Table
from ckptool.tensors.names import number_duplicate_names

_QUANTIZED_OPERATOR = re.compile(r"Quant|Dequant|Integer|NBits|Bnb4|(^|\.)Q[A-Z]")
_PACKING_OPERATOR = re.compile(r"NBits|Bnb4|FpQ4|BlockQuantized|QMoE")
"""These operators of ONNX Runtime take bytes that hold several codes each."""


def read_table(file: File) -> Table:
    """List the tensors of the model in `file`. Damage hides only what comes after it."""
    contents = ModelContents(file)
    if contents.damage and not contents.tensors:
        raise contents.damage
    if contents.main_graph is None:
        raise CorruptError("it has no graph: it is cut short, or no ONNX model", path=file.path)

    external_data = ExternalData(file, _iter_locations(contents.tensors))
    maker = EntryMaker(file, external_data)
    tensors, notes = number_duplicate_names((tensor.name, tensor) for tensor in contents.tensors)
    entries = {name: maker.make_entry(tensor) for name, tensor in tensors.items()}
    problems, unusable_files = external_data.diagnose_files()
    for name, entry in entries.items():
        if entry.pieces:
            entry.error = unusable_files.get(entry.pieces[0].file)
        entry.role = find_role(tensors[name], tensors)
    is_quantized = any(map(_QUANTIZED_OPERATOR.search, contents.operators))
    return Table(
        format="onnx",
        entries=entries,
        files=[file, *external_data.files.values()],
        read_metadata=partial(read_metadata, file, contents.operators, entries),
        problems=[contents.damage, *problems] if contents.damage else problems,
        complete=contents.damage is None,
        notes=notes,
        quantization="onnx" if is_quantized else None,
        codes_have_real_shapes=is_quantized and not any(map(_PACKING_OPERATOR.search, contents.operators)),
    )


def _iter_locations(tensors: Iterable[StoredTensor]) -> Iterator[str]:
    """Yield the location of each tensor's external data."""
    for tensor in tensors:
        for part in tensor.sparse or (tensor,):
            if part.external:
                yield part.external.get("location", "")
