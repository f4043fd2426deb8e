"""Builds the table of a TFLite model: the constants of all its subgraphs, and what the model says about itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.tflite.entries import declare_codes, make_entry, read_dtype
from ckptool.formats.tflite.fields import Buffer, Metadata, Model, OperatorCode, SignatureDef, SubGraph, Tensor
from ckptool.formats.tflite.flatbuffer import FlatBuffer, FlatTable, Vector
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.table import Entry, ScaledCodes, Table, forget_unshared_storages
from ckptool.tensors.names import number_duplicate_names

_SCHEMA_VERSION = 3
_MIN_TENSOR_BYTES = 8
"""A tensor takes its place in a list, and the distance to its vtable."""


def read_table(file: File) -> Table:
    """List the constant tensors of the model in `file`."""
    weights: list[ScaledCodes] = []
    with translate_parser_errors(file.path, "TFLite model"):
        model = FlatBuffer(file).read_root()
        if (version := model.read_integer(Model.VERSION)) != _SCHEMA_VERSION:
            raise UnsupportedError(f"version {version} of TFLite's schema is not supported", path=file.path)
        buffers = [_locate_buffer(buffer) for buffer in model.read_tables(Model.BUFFERS, lie_among_values=True)]
        entries, notes = number_duplicate_names(_iter_constants(file, model, buffers, weights))
        custom_operators = _list_custom_operators(model)  # They come last, so this also notices a cut.
    _part_unequal_sharers(file, weights, entries)
    forget_unshared_storages(entries)
    cut = file.missing_bytes_error(max((start + length for start, length in buffers), default=0))
    return Table(
        format="tflite",
        entries=entries,
        files=[file],
        read_metadata=partial(_read_metadata, file, buffers, custom_operators),
        problems=[cut] if cut else [],
        notes=notes,
        scaled_codes=_name_weights(weights, entries),
    )


def _locate_buffer(buffer: FlatTable) -> Vector:
    """Return where a buffer's bytes lie. A flatbuffer ends at 2 GB, so those of a large model come after it."""
    offset = buffer.read_integer(Buffer.OFFSET, 8)
    if offset > 1:  # The converter leaves 1 in an empty buffer.
        return Vector(offset, buffer.read_integer(Buffer.SIZE, 8))
    return buffer.locate_vector(Buffer.DATA)


def _iter_constants(
    file: File, model: FlatTable, buffers: Sequence[Vector], weights: list[ScaledCodes]
) -> Iterator[tuple[str, Entry]]:
    """Yield each constant with its name, and add the quantized ones to `weights`.

    Scales and zero points that are no tensors of the model are listed too, so that a manifest covers them.
    """
    subgraphs = model.read_tables(Model.SUBGRAPHS)
    if not subgraphs:
        raise CorruptError("it has no subgraph", path=file.path)
    # Offsets may lead to one list or name many times over.
    count = sum(subgraph.locate_vector(SubGraph.TENSORS).length for subgraph in subgraphs)
    if count * _MIN_TENSOR_BYTES > file.size:
        raise CorruptError(f"a file of {file.size} bytes cannot hold its {count} tensors", path=file.path)
    limits.require_within(count, limits.MAX_TENSORS, "tensors", file.path)
    name_bytes = 0
    for number, subgraph in enumerate(subgraphs):
        tensors = subgraph.read_tables(SubGraph.TENSORS)
        entries = (make_entry(file, tensor, buffers) for tensor in tensors)
        constants = {index: entry for index, entry in enumerate(entries) if entry}
        identities = set(map(id, constants.values()))
        for index, entry in constants.items():
            name = tensors[index].read_text(Tensor.NAME) or f"subgraph_{number}/tensor_{index}"
            name_bytes += len(name)
            limits.require_within(name_bytes, limits.MAX_NAME_BYTES, "bytes of names or more", file.path)
            yield name, entry
            if weight := declare_codes(file, tensors[index], entry, constants):
                weights.append(weight)
                for suffix, part in ((".scale", weight.scales), (".zero_point", weight.zero_points)):
                    if part and part.pieces and id(part) not in identities:
                        yield name + suffix, part


def _part_unequal_sharers(file: File, weights: Sequence[ScaledCodes], entries: dict[str, Entry]) -> None:
    """Let codes that share a buffer count as one weight only if their scales and zero points are the same too."""
    user_counts = Counter(entry.storage for entry in entries.values())
    shared = [weight for weight in weights if weight.codes.storage and user_counts[weight.codes.storage] > 1]

    def identify(part: Entry | None) -> Hashable:
        if part is None or not part.pieces:
            return None
        from blake3 import blake3

        return part.storage or blake3(file.read_available(part.pieces[0].position, part.nbytes or 0)).digest()

    identities = file.store.map(lambda weight: (identify(weight.scales), identify(weight.zero_points)), shared)
    for weight, identity in zip(shared, identities, strict=True):
        weight.codes.storage = (weight.codes.storage, weight.block, identity)


def _name_weights(weights: Sequence[ScaledCodes], entries: dict[str, Entry]) -> dict[str, ScaledCodes]:
    """Give each weight the names under which its parts are listed, and return them by those of their codes."""
    names = {id(entry): name for name, entry in entries.items()}
    for weight in weights:
        parts = (weight.codes, weight.scales, weight.zero_points)
        weight.stored_names = [names[id(part)] for part in parts if id(part) in names]
    return {weight.stored_names[0]: weight for weight in weights}


def _list_custom_operators(model: FlatTable) -> list[str]:
    codes = dict.fromkeys(model.read_tables(Model.OPERATOR_CODES))
    return sorted({code.read_text(OperatorCode.CUSTOM_CODE) for code in codes} - {""})


def _read_metadata(file: File, buffers: Sequence[Vector], custom_operators: list[str]) -> dict[str, Any]:
    """Return a model's description, inputs, outputs and signatures, as far as damage allows."""
    metadata: dict[str, Any] = {}
    with suppress(CorruptError), translate_parser_errors(file.path, "TFLite model"):
        model = FlatBuffer(file).read_root()
        subgraphs = model.read_tables(Model.SUBGRAPHS)
        metadata["description"] = model.read_text(Model.DESCRIPTION)
        metadata["subgraphs"] = len(subgraphs)
        metadata["signatures"] = [each.read_text(SignatureDef.KEY) for each in model.read_tables(Model.SIGNATURE_DEFS)]
        metadata["custom_operators"] = custom_operators
        tensors = subgraphs[0].read_tables(SubGraph.TENSORS)
        for key, field in (("inputs", SubGraph.INPUTS), ("outputs", SubGraph.OUTPUTS)):
            ends = (tensors[index] for index in subgraphs[0].read_integers(field, len(tensors)))
            metadata[key] = {tensor.read_text(Tensor.NAME): _describe_type(tensor) for tensor in ends}
        for item in model.read_tables(Model.METADATA):
            if item.read_text(Metadata.NAME) == "min_runtime_version":
                start, length = buffers[item.read_integer(Metadata.BUFFER)]
                version = file.read(start, min(length, limits.MAX_KEY_BYTES))
                metadata["min_runtime_version"] = version.rstrip(b"\0").decode(errors="replace")
    return {key: value for key, value in metadata.items() if value}


def _describe_type(tensor: FlatTable) -> str:
    """Return the type of an input or output, such as `float32 [?, 224, 224, 3]`."""
    field = Tensor.SHAPE_SIGNATURE if tensor.has(Tensor.SHAPE_SIGNATURE) else Tensor.SHAPE
    sizes = ("?" if size < 0 else str(size) for size in tensor.read_integers(field, limits.MAX_RANK))
    return f"{read_dtype(tensor)} [{', '.join(sizes)}]"
