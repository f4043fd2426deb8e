"""Spells the commands that messages suggest, for the shells of this system."""

import re
import shlex
import sys

_PLAIN_ON_WINDOWS = r"[\w./:=+-]+"
_ACTIVE_ON_WINDOWS = r'["`\u201c-\u201e]|\$(?![/\\=]|$)|%(?=.*%)'
"""Even between double quotes, cmd or PowerShell would act on these. No way to escape them works in both."""


def quote_word(text: str) -> str:
    """Return `text` as one word of a command. On Windows, `?` stands for each character that cannot be quoted."""
    if sys.platform == "win32":
        if re.fullmatch(_PLAIN_ON_WINDOWS, text):
            return text
        harmless = re.sub(_ACTIVE_ON_WINDOWS, "?", text)
        last_backslashes = harmless.removeprefix(harmless.rstrip("\\"))  # Unless doubled, they escape the quote.
        return f'"{harmless}{last_backslashes}"'
    return shlex.quote(text)
