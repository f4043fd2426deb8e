"""Reads TensorFlow Lite (LiteRT) models. Each is one flatbuffer: subgraphs, their tensors, and buffers of values."""

from ckptool.formats.detection import Format, Probe
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_tflite(file: File) -> Table:
    """Return the table of one TFLite model."""
    from ckptool.formats.tflite.listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    return probe.head[4:8] == b"TFL3"


FORMAT = Format("tflite", open_tflite, _sniff, suffixes=(".tflite",), is_last_resort=True)
