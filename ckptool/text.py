"""Writes names, values and figures as text or JSON that a terminal or a shell will show, and never obey.

Sizes, counts and shares are rounded for a person at a terminal, and exact for a pipe.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ckptool.patterns import compile_lazily
from ckptool.storage.pathnames import quote_word

# Control characters, line separators, marks that reorder text, and the surrogates by which Python stands in
# for bytes that are not UTF-8.
_UNSAFE_CHARACTER = compile_lazily("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The UTF-8 encodings of those unsafe characters that a JSON encoder leaves unescaped.
_UNSAFE_IN_JSON = compile_lazily(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")

SPARKLINE_BARS = "▁▂▃▄▅▆▇█"


# Names and strings


def escape(text: str) -> str:
    """Return `text` with its unsafe characters as backslash escapes, so that it prints as one harmless line."""
    return text if text.isprintable() else _UNSAFE_CHARACTER.sub(_escape_character, text)


def selection_label(name: str, index: str | None) -> str:
    """Return a tensor's name with its index if it has one, such as `embed[:4]`, escaped."""
    return escape(name if index is None else f"{name}[{index}]")


def quote_for_shell(text: str) -> str:
    """Return `text` escaped and quoted as one word of a command that a person may paste into a shell."""
    return quote_word(escape(text))


def escape_value(value: bytes) -> str:
    """Return a value of a string tensor escaped, with its backslashes doubled so that its bytes can be recovered."""
    return escape(value.decode(errors="surrogateescape").replace("\\", "\\\\"))


def _escape_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:  # This surrogate stands for a byte that is not UTF-8.
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


# JSON


def to_json(value: Any) -> bytes:
    """Encode any value as one line of strict JSON that is safe to print."""
    return _escape_json_controls(msgspec.json.encode(to_json_types(value)))


def to_json_lines(rows: Sequence[Any]) -> bytes:
    """Encode each row as a line of JSON that is safe to print. This is fast, but a NaN or an infinity becomes null."""
    try:
        return _escape_json_controls(msgspec.json.Encoder().encode_lines(rows))
    except UnicodeEncodeError:  # Some name is not UTF-8.
        return b"".join(to_json(row) + b"\n" for row in rows)


def to_json_types(value: Any) -> Any:
    """Convert any value to the types that strict JSON has.

    A NaN or an infinity becomes a string, a complex number becomes `[re, im]`, and text that is not UTF-8 becomes
    `{"base64": ...}`. An array becomes lists, and an object of any other type becomes its `str`.
    """
    if isinstance(value, float):
        return value if math.isfinite(value) else _spell_nonfinite(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return value if value.isascii() else to_json_types(_recover_bytes(value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            from base64 import b64encode

            return {"base64": b64encode(value).decode()}
    if isinstance(value, complex):
        return [to_json_types(value.real), to_json_types(value.imag)]
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, dict):
        return {_to_json_key(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, msgspec.Struct):
        return to_json_types(msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=str))
    if hasattr(value, "tolist"):
        return to_json_types(value.tolist())
    return to_json_types(str(value))


def _spell_nonfinite(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def _recover_bytes(text: str) -> bytes:
    """Return the bytes that `text` was decoded from, even if they were not UTF-8."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def _to_json_key(key: Any) -> str:
    """Convert a dictionary's key to a string, the only type that JSON allows for one."""
    converted = to_json_types(key)
    return converted if isinstance(converted, str) else escape(str(key))


def _escape_json_controls(encoded: bytes) -> bytes:
    """Escape the control characters that JSON allows as they are, but that a terminal would obey."""
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded
    return _UNSAFE_IN_JSON.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), encoded)


# Figures


def format_size(nbytes: int | None) -> str:
    """Return a size such as `262.1 kB`, or `?` if it is unknown."""
    if nbytes is None:
        return "?"
    return _format_in_thousands(nbytes, [" B", " kB", " MB", " GB", " TB", " PB"])


def format_short_count(count: int) -> str:
    """Return a rounded count such as `65.5k` or `7.2B`."""
    return _format_in_thousands(count, ["", "k", "M", "B", "T"])


def _format_in_thousands(value: float, suffixes: list[str]) -> str:
    """Return `value` with the first suffix that brings it below 1000. Each stands for 1000 times the one before."""
    power = 0
    # From 999.95 on, a value would be rounded to 1000.0.
    while value >= 999.95 and power < len(suffixes) - 1:
        value /= 1000
        power += 1
    decimals = 1 if power else 0
    return f"{value:.{decimals}f}{suffixes[power]}"


def format_count(count: int, noun: str) -> str:
    """Return an exact count with its noun, such as `1 tensor` or `1,024 tensors`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_percent(part: int, total: int) -> str:
    """Return `part` as a percentage of `total`. Rounding never turns a few into 0%, or nearly all into 100%."""
    if part == 0:
        return "0%"
    if part == total:
        return "100%"
    share = part / total
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def format_number(value: float | None) -> str:
    """Return a number to four significant digits, or `-` for None. An integer of up to nine digits stays exact."""
    if value is None:
        return "-"
    if isinstance(value, int) and abs(value) < 10**9:
        return str(value)
    return f"{value:.4g}"


def format_shape(shape: Sequence[int] | None) -> str:
    """Return a shape or an index such as `[8, 16]`, or an empty string for None."""
    return "" if shape is None else str(list(shape))


def format_sparkline(counts: Sequence[int]) -> str:
    """Return a histogram as a line of bars, one character for each bin. Only an empty bin is blank."""
    largest_count = max(counts, default=0)
    tallest_bar = len(SPARKLINE_BARS) - 1
    return "".join(SPARKLINE_BARS[count * tallest_bar // largest_count] if count else " " for count in counts)


def format_pipe_field(value: object) -> str:
    """Return one field of a line for a pipe: exact, escaped, with no spaces in a shape, and `-` for None."""
    if value is None:
        return "-"
    if isinstance(value, tuple):
        return str(list(value)).replace(" ", "")
    return escape(str(value))


def format_pipe_line(values: Iterable[object]) -> str:
    """Return values as a tab-separated line for a pipe."""
    return "\t".join(format_pipe_field(value) for value in values)
