"""Tells from an output's name which kind of model file other programs will take it for."""

from ckptool.formats import foreign, registry
from ckptool.storage.archives import signatures


def find_model_suffix(path: str, *, include_generic: bool) -> str | None:
    """Return the ending of `path` if it is that of a model format. A generic one, like `.bin`, has other uses too."""
    suffixes = (*registry.checkpoint_suffixes(include_generic=include_generic), *foreign.SUFFIXES, *signatures.SUFFIXES)
    return next((suffix for suffix in suffixes if path.lower().endswith(suffix)), None)
