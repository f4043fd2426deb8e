"""Names the formats that ckptool knows and does not read, so that a sound file of one is never called damaged."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptool.errors import UnsupportedError
from ckptool.formats.detection import Probe, diagnose_failed_download
from ckptool.storage.archives.signatures import detect_archive
from ckptool.storage.files import File
from ckptool.storage.store import Store

_CONVERTED = "Name the checkpoint that it was made from."
_PACKED = "Unpack it first."
_MAX_EXAMINED_FILES = 8


class _ForeignFormat(NamedTuple):
    description: str
    signature: bytes | None
    """A regular expression for the start of its files."""
    suffixes: tuple[str, ...] = ()
    """The endings of its files' names. They decide only for a file that has no known signature."""
    hint: str = "Load it with its own library, and save the weights as safetensors or npz."


_FORMATS = (
    _ForeignFormat("an OpenVINO model", rb"(<\?xml[^>]*>)?\s*<net\s", hint=_CONVERTED),
    _ForeignFormat("a LiteRT-LM bundle", rb"LITERTLM", (".litertlm",), _CONVERTED),
    _ForeignFormat("an ExecuTorch program", rb".{4}(ET|FT)\d\d", (".pte", ".ptd"), _CONVERTED),
    _ForeignFormat("an ONNX Runtime model (.ort)", rb".{4}ORTM", (".ort",), _CONVERTED),
    _ForeignFormat("an ONNX model as text", rb"ir_version: \d|<\s+ir_version: \d", (".onnxtxt",)),
    _ForeignFormat("a Core ML model", None, (".mlmodel", ".mlpackage", ".mlmodelc"), _CONVERTED),
    _ForeignFormat("a Core ML model's weights", rb".{4}\x02\0{59}\xef\xbe\xad\xde", hint=_CONVERTED),
    _ForeignFormat("a TensorRT engine", rb"[pf]trt.\0\0\0", (".engine", ".plan", ".trt"), _CONVERTED),
    _ForeignFormat("a protobuf message other than a TensorFlow graph or an ONNX model", None, (".pb",)),
    _ForeignFormat("a GGML model from before GGUF", rb"(lm|fm|tj|al)gg", (".ggml",), "Convert it to GGUF."),
    _ForeignFormat("an MXNet parameter file", rb"\x12\x01\0{14}", (".params",)),
    _ForeignFormat("a Caffe model", None, (".caffemodel", ".solverstate")),
    _ForeignFormat("a Darknet model", None, (".weights",)),
    _ForeignFormat("a Lua Torch model", rb"[\x03\x04]\0\0\0\x01\0\0\0\x03\0\0\0V 1", (".t7",)),
    _ForeignFormat("a Paddle inference model", None, (".pdmodel", ".pdiparams"), _CONVERTED),
    _ForeignFormat("a MindSpore model", None, (".mindir",)),
    _ForeignFormat("an ncnn model", rb"7767517\r?\n", hint=_CONVERTED),
    _ForeignFormat("an MNN model", None, (".mnn",), _CONVERTED),
    _ForeignFormat("an RKNN model", rb"RKNN", (".rknn",), _CONVERTED),
    _ForeignFormat("a fastText model", rb"\xba\x16\x4f\x2f", (".ftz",)),
    _ForeignFormat("a CatBoost model", rb"CBM1", (".cbm",)),
    _ForeignFormat("a MATLAB file from before version 7.3", rb"MATLAB 5\.0", hint="Save it with `-v7.3`, as HDF5."),
    _ForeignFormat("a 7z archive", rb"7z\xbc\xaf", hint=_PACKED),
    _ForeignFormat("a rar archive", rb"Rar!\x1a\x07", hint=_PACKED),
    _ForeignFormat("an lz4 file", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", hint=_PACKED),
    _ForeignFormat("an lzip file", rb"LZIP\x01", hint=_PACKED),
    _ForeignFormat("a file of Unix compress", rb"\x1f\x9d[\x89-\x90]", hint=_PACKED),
    _ForeignFormat("a Brotli file", None, (".br",), _PACKED),
)
SUFFIXES = tuple(suffix for format in _FORMATS for suffix in format.suffixes)


def diagnose_foreign_format(probe: Probe) -> UnsupportedError | None:
    """Return the error for a file of one of these formats, and None for any other."""
    path = probe.file.path
    found = _find_by_signature(probe.head)
    if found is None and not (detect_archive(probe.head) or diagnose_failed_download(probe)):
        found = _find_by_name(path) or _find_by_companion(probe)
    return _refuse(found, path) if found else None


def diagnose_foreign_folder(store: Store, folder: str, names: Sequence[str]) -> UnsupportedError | None:
    """Return the error for a folder without a checkpoint, if it is a model of one of these formats or holds one."""
    if found := _find_by_name(folder.rstrip("/")):
        return _refuse(found, folder)
    for name in [name for name in names if _find_by_name(name) or name.endswith(".bin")][:_MAX_EXAMINED_FILES]:
        path = posixpath.join(folder, name)
        if store.is_file(path):
            if error := diagnose_foreign_format(Probe(File(store, path))):
                return error
        elif found := _find_by_name(name):
            return _refuse(found, path)
    return None


def _find_by_signature(head: bytes) -> _ForeignFormat | None:
    return next((each for each in _FORMATS if each.signature and re.match(each.signature, head, re.DOTALL)), None)


def _find_by_name(path: str) -> _ForeignFormat | None:
    return next((each for each in _FORMATS if path.endswith(each.suffixes)), None)


def _find_by_companion(probe: Probe) -> _ForeignFormat | None:
    """Recognise the `.bin` of OpenVINO or ncnn, which is bare values, by the description with the same stem."""
    stem, suffix = os.path.splitext(probe.file.path)
    store = probe.file.store
    for path in (f"{stem}.xml", f"{stem}.param") if suffix == ".bin" else ():
        if store.is_file(path):
            return _find_by_signature(Probe(File(store, path)).head)
    return None


def _refuse(format: _ForeignFormat, path: str) -> UnsupportedError:
    return UnsupportedError(f"this is {format.description}, which ckptool does not read", path=path, hint=format.hint)
