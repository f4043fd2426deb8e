"""Chooses the writer for an output by its name."""

from ckptool.formats.registry import find_model_suffix
from ckptool.writers.npz import NpzWriter
from ckptool.writers.safetensors import SafetensorsWriter
from ckptool.writers.writer import Writer

WRITERS: tuple[type[Writer], ...] = (SafetensorsWriter, NpzWriter)


def choose_writer(path: str) -> type[Writer]:
    """Return the writer that the ending of `path` asks for, or else that of safetensors."""
    return next((writer for writer in WRITERS if path.lower().endswith(writer.suffixes)), SafetensorsWriter)


def find_promised_suffix(path: str) -> str | None:
    """Return the ending of `path` if it promises a model file, of a format that ckptool writes or of another."""
    own = (suffix for suffix in choose_writer(path).suffixes if path.lower().endswith(suffix))
    return next(own, None) or find_model_suffix(path, include_generic=True)
