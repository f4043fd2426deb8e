"""This module checks where the tensors of a GGUF file lie, and whether the file holds one whole model or part."""

import os

from ckptool.errors import CkptoolError, CorruptError, MissingError
from ckptool.formats.gguf.header import MAGIC, Header
from ckptool.formats.shard_names import ShardName
from ckptool.storage.files import File
from ckptool.tables.table import Entry


def check_offsets(path: str, header: Header, entries: dict[str, Entry]) -> tuple[int, Entry | None]:
    """Give an error to each entry that is misaligned or overlaps another.

    Return the offset in the file at which the last tensor ends, and that tensor's entry if there is one.
    """
    data_bytes = 0
    last_name = None
    for offset, name in sorted((info.offset_bytes, name) for name, info in header.tensors.items()):
        entry = entries[name]
        if 0 in entry.shape:
            continue
        if offset % header.alignment:
            cause = f"its offset, {offset}, is no multiple of the alignment, {header.alignment}"
            entry.error = CorruptError(cause, path=path)
            continue
        if last_name is not None and offset < data_bytes:
            entry.error = CorruptError(f'its bytes overlap those of "{last_name}"', path=path)
            entries[last_name].error = CorruptError(f'its bytes overlap those of "{name}"', path=path)
        end = offset + (entry.nbytes or 1)  # A tensor of unknown size has at least one byte.
        if end > data_bytes:
            data_bytes = end
            last_name = name
    if last_name is None:
        return header.size, None
    return header.data_offset + data_bytes, entries[last_name]


def diagnose_joined_files(file: File, header: Header, data_end: int) -> CkptoolError | None:
    """Return an error if a second GGUF file begins where the data of the first one ends."""
    # Writers differ in whether they pad the last tensor.
    for start in (data_end, header.align(data_end)):
        if start + len(MAGIC) <= file.size and file.read(start, len(MAGIC)) == MAGIC:
            break
    else:
        return None
    part_count = header.layout.get("split.count", 0)
    if part_count > 1:
        mistake = "the parts of a split GGUF model were joined with `cat`"
        first_name = ShardName.numbered("NAME", 1, part_count, ".gguf")
        hint = (
            f"Each part is a whole GGUF file: keep them apart, as {first_name} and so on, "
            "and name any one. `llama-gguf-split --merge` makes one file of them."
        )
    else:
        mistake = "several GGUF files were joined, as with `cat`"
        hint = f"`head -c {start}` gives the first alone."
    cause = f"{mistake}: another starts at byte {start}, and only the first is listed"
    return CorruptError(cause, path=file.path, hint=hint)


def diagnose_renamed_part(path: str, header: Header) -> CkptoolError | None:
    """Return an error if the file is a part of a split model and its name does not say so.

    Only its name leads from one part to the others.
    """
    count = header.layout.get("split.count", 0)
    number = header.layout.get("split.no", 0) + 1
    if count < 2:
        return None
    name = ShardName.parse(os.path.basename(path))
    if name and (name.number, name.total) == (number, count):
        return None
    if not name and header.layout.get("split.tensors.count") == len(header.tensors):
        return None  # A tool has merged the parts and kept their keys.
    cause = f"it is part {number} of a GGUF model split into {count}, but is not named so: parts are missing"
    right_name = ShardName.numbered("NAME", number, count, ".gguf")
    hint = f"Call it {right_name} and put the other parts beside it, without joining them."
    return MissingError(cause, path=path, hint=hint)
