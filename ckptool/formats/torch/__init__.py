"""Reads the files of torch.save: a pickle, in which each tensor is a view of a storage that lies outside it."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.formats.torch.unzipped import PICKLE_NAME, find_pickle, name_after_folder
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_torch(file: File) -> Table:
    """Return the table of a file of torch.save, TorchScript or torch.export."""
    from ckptool.formats.torch.opening import read_any_table

    return read_any_table(file)


def _sniff(probe: Probe) -> bool:
    from ckptool.formats.torch.signatures import is_torch_file

    return is_torch_file(probe)


FORMAT = Format(
    "torch",
    open=open_torch,
    sniff=_sniff,
    suffixes=(".pt", ".pth", ".pth.tar", ".ckpt", ".pt2"),
    find_entry_file=find_pickle,
    entry_file_name=PICKLE_NAME,
    display_name=name_after_folder,
    read_step=read_step_from_metadata,
    framework_prefixes=("pytorch_", "rust_"),
    generic_suffixes=(".bin",),
    likely_names=((), ("pytorch_model.bin.index.json",), ("pytorch_model.bin", PICKLE_NAME)),
)
