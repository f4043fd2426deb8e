"""Reads and writes the JSON documents that lie beside or before the tensors.

ckptool uses msgspec for JSON. Only what msgspec cannot do is left to Python's `json` module, and only here.
"""

import json
from collections import Counter
from typing import Any, TypeVar

import msgspec

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource

T = TypeVar("T")


def read_json(source: ByteSource, what: str = "JSON") -> Any:
    """Read a JSON document. `what` names it in the error if it is damaged.

    Python's writers leave `NaN` and `Infinity` in such files, and editors on Windows leave a byte-order mark or
    UTF-16. msgspec refuses all of these.
    """
    with translate_parser_errors(source.path, what):
        return require_limited_depth(json.loads(_read_within_limits(source)))


def read_settings(source: ByteSource, what: str = "JSON") -> dict[str, Any]:
    """Read a file of settings, such as `config.json`. It is a JSON object, and all its text can be written as UTF-8."""
    limits.require_within(source.size, limits.MAX_SETTINGS_BYTES, "bytes of settings", source.path)
    settings = read_json(source, what)
    if not isinstance(settings, dict):
        raise CorruptError("it is not a JSON object", path=source.path)
    _require_text(settings, source.path)
    return settings


def _require_text(document: Any, path: str) -> None:
    """Raise if a JSON object has a lone surrogate, which Python's `json` lets through and no encoder takes."""
    for key, value in document.items() if isinstance(document, dict) else ():
        try:
            msgspec.json.encode([key, value])
        except UnicodeEncodeError as error:
            character = ascii(error.object[error.start]).strip("'")
            cause = f"its setting {json.dumps(key)} holds {character}, a lone surrogate, which is not text"
            raise UnsupportedError(cause, path=path, hint="Remove that character.") from error


def read_json_as(source: ByteSource, document_type: type[T], what: str) -> T:
    """Read a JSON document as `read_json` does, but into a type, which is faster. A misfit raises `ValidationError`."""
    try:
        return msgspec.json.decode(_read_within_limits(source), type=document_type)
    except (msgspec.DecodeError, ValueError, RecursionError):
        document = read_json(source, what)
        _require_text(document, source.path)
        return msgspec.convert(document, document_type)


def _read_within_limits(source: ByteSource) -> bytes:
    """Return a document's bytes, unless it would take many times as much memory once it is parsed."""
    limits.require_within(source.size, limits.MAX_HEADER_BYTES, "bytes of JSON", source.path)
    # No object takes under 2 bytes, so asking for them has a shorter file reported as cut short.
    data = source.read(0, max(source.size, 2))
    if len(data) > limits.JSON_ALLOWANCE_VALUES:
        most = limits.JSON_ALLOWANCE_VALUES + len(data) // limits.MIN_BYTES_PER_JSON_VALUE
        limits.require_within(sum(map(data.count, b",[{")), most, "values of JSON", source.path)
    return data


def parse_with_constants_as_text(data: bytes) -> Any:
    """Parse a JSON document, and take a bare `NaN` or `Infinity`, which JSON does not allow, for that word."""
    return json.loads(data, parse_constant=str)


def detect_encoding(head: bytes) -> str:
    """Return the encoding of a text that starts with `head`, going by its byte-order mark or its NULs."""
    return json.detect_encoding(head)


def find_duplicate_key(text: bytes) -> str | None:
    """Return a key that a JSON object has twice, if there is one. msgspec keeps the last one without a word."""
    counts = Counter(key for key, _ in json.loads(text, object_pairs_hook=list))
    return next((key for key, count in counts.items() if count > 1), None)


def encode_ascii_json(document: Any) -> bytes:
    """Return indented JSON that reads the same in any locale's encoding. msgspec cannot escape what is not ASCII."""
    return json.dumps(document, indent=2).encode() + b"\n"


def require_limited_depth(document: Any) -> Any:
    """Return `document`, or raise `ValueError` if it nests too deeply to be walked or printed."""
    level = [document]
    for _ in range(limits.MAX_DEPTH + 1):
        children: list[Any] = []
        for value in level:
            if type(value) is dict:
                children += value.values()
            elif type(value) is list:
                children += value
        if not children:
            return document
        level = children
    raise ValueError(f"it is nested more than {limits.MAX_DEPTH} deep")
