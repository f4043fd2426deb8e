"""Build the table of a plain pickle: its arrays by name, its metadata and its notes."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckptool.errors import CorruptError
from ckptool.formats.pickle.container import PlainContainer
from ckptool.formats.pickle.paddle import restore_paddle_tensors
from ckptool.formats.pickle.signatures import find_codec
from ckptool.formats.torch.listing import (
    get_stem,
    list_problems,
    name_entries,
    read_metadata,
    read_metadata_under,
)
from ckptool.formats.torch.roles import assign_roles
from ckptool.formats.torch.walk import walk_pickle
from ckptool.storage.archives.signatures import HEAD_BYTES
from ckptool.storage.files import File
from ckptool.tables.pickle_globals import PickleGlobals, recording_globals
from ckptool.tables.table import Table, forget_unshared_storages


def read_table(file: File) -> Table:
    """Return the table of a plain pickle. Its tensors are named as those of a torch.save file are."""
    codec = find_codec(file.read_available(0, HEAD_BYTES))
    with recording_globals() as found_globals:
        container = _open_compressed(file, codec, found_globals) if codec else PlainContainer(file, found_globals)
        walk = walk_pickle(container)
    entries, notes = name_entries(walk, get_stem(file))
    restore_paddle_tensors(container, entries)
    forget_unshared_storages(entries)
    assign_roles(container.root, entries)
    problems = list_problems(container, walk)
    if not entries and not problems:
        notes.append("this pickle holds no arrays. `info` shows its other values.")
    facts: dict[str, Any] = {"container": container.kind}
    if codec:
        facts["compression"] = "bz2" if codec == "bzip2" else codec  # This is joblib's name for it.
    return Table(
        format="pickle",
        entries=entries,
        files=[file],
        read_metadata=partial(read_metadata, container, get_stem(file), facts),
        problems=problems,
        complete=not problems,
        notes=container.notes + notes,
        is_lone_array="" in walk.paths,
        pickle_globals=found_globals,
        read_metadata_under=partial(read_metadata_under, container, get_stem(file)),
    )


def _open_compressed(file: File, codec: str, found_globals: PickleGlobals) -> PlainContainer:
    """Read the pickles in a compressed file. Damage to the compression explains any that they seem to have."""
    from ckptool.storage.archives.decompression import open_content, read_to_end

    content = open_content(file, codec)
    read_to_end(content)
    try:
        container = PlainContainer(content, found_globals)
    except CorruptError as error:
        raise content.damage or error from None
    container.damage = content.damage or container.damage
    return container
