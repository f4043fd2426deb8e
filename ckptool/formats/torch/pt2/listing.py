"""Build the table of a `.pt2` archive, in any of the layouts that releases of torch have written."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import UnsupportedError
from ckptool.formats.torch.listing import CLASSES_KEY
from ckptool.formats.torch.pt2.config import read_compiled_weights, read_payloads
from ckptool.formats.torch.pt2.members import MemberReader
from ckptool.storage.files import File
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.pickle_globals import PickleGlobals
from ckptool.tables.table import Entry, Table, forget_unshared_storages
from ckptool.tensors.names import number_duplicate_names

_SAVED_DICT = re.compile(r"serialized_(state_dict|constants)\.(pt|json)|data/(weights|constants)/(?P<model>[^/]+)\.pt")
"""Up to torch 2.8, the weights are one dict that torch.save wrote, and the constants are another."""
_PAYLOAD_CONFIG = re.compile(r"(?P<folder>data/(?P<kind>weights|constants)/)(?P<model>[^/]+)_(?P=kind)_config\.json")
"""From torch 2.9 on, such a config gives the member of each tensor."""
_COMPILED_CONFIG = re.compile(r"data/aotinductor/(?P<model>[^/]+)/weights_config\.json")
"""An AOTInductor package has such a config if its weights were packaged beside its library."""
_OTHER_PICKLE = re.compile(r"serialized_example_inputs\.pt|data/sample_inputs/.+|data/constants/(custom|opaque)_obj_.+")
"""Loading the archive unpickles these members too, though they hold no weights."""
_TENSOR_MEMBER = re.compile(r"data/(weights/weight|constants/tensor)_\d+")
_DEFAULT_MODEL = "model"


def read_table(file: File, archive: ZipArchive, folder: str, found_globals: PickleGlobals) -> Table:
    """Return the parameters, buffers and constants of each model in the archive, whose top folder is `folder`."""
    reader = MemberReader(archive, folder, found_globals)
    for name, member in reader.members.items():
        if not _TENSOR_MEMBER.fullmatch(name):
            archive.locate(member)  # This fails if damage has renamed a config, which would hide its tensors.
        if _OTHER_PICKLE.fullmatch(name):
            reader.record_globals_of(name)

    tensors_of_model: dict[str, list[tuple[str, Entry]]] = {}
    tensor_count = 0
    for model, tensors in _iter_tensor_groups(archive, reader):
        found = tensors_of_model.setdefault(model, [])
        for name, entry in tensors:
            found.append((name, replace(entry)))  # Several names may have one entry, and each gets its own.
            tensor_count += 1
            limits.require_within(tensor_count, limits.MAX_TENSORS, "tensors or more", file.path)
    if not tensors_of_model:
        raise _make_no_weights_error(file.path, reader)

    named_entries = []
    for model, model_tensors in tensors_of_model.items():
        prefix = f"{model}." if len(tensors_of_model) > 1 else ""
        named_entries += [(prefix + name, entry) for name, entry in model_tensors]
    entries, notes = number_duplicate_names(named_entries)
    if any(_COMPILED_CONFIG.fullmatch(name) for name in reader.members):
        notes.append("it is an AOTInductor package, whose compiler may have changed weights or put some into its code")
    forget_unshared_storages(entries)
    metadata = {
        "container": "pt2",
        "byte_order": "big" if reader.big_endian else "little",
        "models": list(tensors_of_model),
        CLASSES_KEY: sorted(found_globals),
    }
    return Table(
        format="torch",
        entries=entries,
        files=[file],
        read_metadata=metadata.copy,
        problems=reader.problems,
        complete=not reader.problems,
        notes=notes,
        pickle_globals=found_globals,
    )


def _iter_tensor_groups(archive: ZipArchive, reader: MemberReader) -> Iterator[tuple[str, Iterator[tuple[str, Entry]]]]:
    """Yield the name of a model with its named tensors, for each member that lists weights or constants."""
    exported_models = set()
    tensors: Iterator[tuple[str, Entry]]
    for name, member in reader.members.items():
        if match := _SAVED_DICT.fullmatch(name):
            model = match["model"] if match["model"] else _DEFAULT_MODEL
            leaves = reader.list_saved_tensors(name) if member.size else []
            tensors = ((path.removeprefix("."), entry) for path, entry in leaves)
        elif match := _PAYLOAD_CONFIG.fullmatch(name):
            model = match["model"]
            tensors = _iter_payload_tensors(archive, reader, name, match["folder"])
        else:
            continue
        exported_models.add(model)
        yield model, tensors

    for name, member in reader.members.items():
        match = _COMPILED_CONFIG.fullmatch(name)
        if match and match["model"] not in exported_models:  # A model that is there in both forms is listed once.
            weights = read_compiled_weights(archive, member)
            yield match["model"], ((key, reader.describe_compiled_weight(weight)) for key, weight in weights.items())


def _iter_payload_tensors(
    archive: ZipArchive, reader: MemberReader, config_name: str, folder: str
) -> Iterator[tuple[str, Entry]]:
    for name, payload in read_payloads(archive, reader.members[config_name]).items():
        for path, entry in reader.describe_payload(folder, payload):
            yield name + path, entry


def _make_no_weights_error(path: str, reader: MemberReader) -> UnsupportedError:
    if any(name.startswith("data/aotinductor/") for name in reader.members):
        cause = "this AOTInductor package has no weights to read: they are compiled into its library, or left out"
        return UnsupportedError(cause, path=path, hint="Save the exported program with torch.export.save instead.")
    return UnsupportedError("this .pt2 archive lists no weights in a layout that ckptool knows", path=path)
