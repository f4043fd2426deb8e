"""Recognises a file of torch.save that has been unzipped into a folder."""

import os
import posixpath

from ckptool.storage.store import Store

PICKLE_NAME = "data.pkl"


def find_pickle(store: Store, path: str) -> str | None:
    """Return the `data.pkl` of an unzipped torch file, given that pickle or its folder."""
    folder, name = os.path.split(path)
    if name != PICKLE_NAME:
        folder = path
        if not store.is_folder(folder) or PICKLE_NAME not in store.list_folder(folder):
            return None
    pickle_path = posixpath.join(folder, PICKLE_NAME)
    # `data.pkl` is a common name. Only torch puts a `version` beside it, in one of two places.
    has_version = any(store.is_file(posixpath.join(folder, version)) for version in ("version", ".data/version"))
    is_torch = has_version or store.is_file(posixpath.join(folder, "data", "0"))
    return pickle_path if is_torch and store.is_file(pickle_path) else None


def name_after_folder(path: str) -> str:
    """Return the folder for the pickle of an unzipped file, and any other path as it is."""
    folder, name = os.path.split(path)
    return folder if name == PICKLE_NAME and folder else path
