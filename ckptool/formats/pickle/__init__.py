"""Reads plain pickles, with their arrays inside: those of `pickle.dump`, joblib, Paddle and `numpy.save` of a dict."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_pickle(file: File) -> Table:
    """Return the table of a plain pickle, which may be compressed or follow a `.npy` header."""
    from ckptool.formats.pickle.listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    from ckptool.formats.pickle.signatures import is_pickle_file

    return is_pickle_file(probe)


FORMAT = Format(
    "pickle",
    open=open_pickle,
    sniff=_sniff,
    read_step=read_step_from_metadata,
    suffixes=(".pkl", ".pickle", ".joblib", ".pdparams"),
    is_last_resort=True,
)
