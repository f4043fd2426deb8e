"""Finds the files of the checkpoints that a name means. The name is a file, prefix, index, folder or pattern.

The walk is imported on first use, so that naming a file does not pay for the rules of folders and patterns.
"""

import os
import posixpath
from functools import partial

from msgspec.structs import replace

from ckptool import notes
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, PIPELINE_INDEX_NAME
from ckptool.discovery.finder import SourceFinder, read_indexed_source
from ckptool.discovery.source import Source, single_file_source
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe
from ckptool.formats.shards import INDEX_EXTENSION, ShardName, WantedNames, is_index_name, starts_like_index
from ckptool.storage.archives.signatures import leads_through_archive
from ckptool.storage.files import File
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.registry import enter_archives, open_as_archive
from ckptool.storage.store import Store

_NO_LISTING_HINT = "The server lists no folders, so name a file, an index, a prefix or a -N-of-M shard."


def locate(
    store: Store, name: str, any_format: bool = False, *, has_join_rules: bool = False, wanted_names: WantedNames = ()
) -> Source:
    """Return the checkpoint that `name` means. All the matches of a pattern are taken as the shards of one.

    The options are those of a `SourceFinder`.
    """
    with store.caching():
        finder = SourceFinder(store, any_format=any_format, has_join_rules=has_join_rules, wanted_names=wanted_names)
        [source] = _locate(finder, name, allow_several=False)
        return source


def locate_each(
    store: Store, name: str, *, has_join_rules: bool = False, wanted_names: WantedNames = ()
) -> list[Source]:
    """Return every checkpoint that `name` means, in natural order. Only a pattern can mean more than one."""
    with store.caching():
        finder = SourceFinder(store, has_join_rules=has_join_rules, wanted_names=wanted_names)
        return _locate(finder, name, allow_several=True)


def _locate(finder: SourceFinder, name: str, *, allow_several: bool) -> list[Source]:
    store = finder.store
    # A server is not asked about the folders above a name that is merely wrong.
    if leads_through_archive(name) or not (store.is_remote or store.exists(name)):
        inside = enter_archives(store, name)
        if inside is not store:
            return _locate(finder.within(inside), name, allow_several=allow_several)
    if store.is_remote:
        from ckptool.discovery.likely_names import probe_likely_names

        probe_likely_names(store, name)

    if store.is_folder(name):
        return [_locate_folder(finder, name)]
    if store.exists(name):
        return [_locate_file(finder, name)]
    if source := finder.find_by_prefix(name):
        return [source]
    if not has_wildcards(name):
        raise _not_found_error(finder, name, "no such file or folder")
    from ckptool.discovery.choosing import choose_among_matches

    look_into_archive = partial(locate_archive_match, finder)
    sources = choose_among_matches(finder, name, look_into_archive, allow_several=allow_several)
    if not sources:
        raise _not_found_error(finder, name, "no file matches this pattern")
    return sources


def _locate_folder(finder: SourceFinder, folder: str) -> Source:
    """Return the checkpoint that a folder means. An archive in it counts only if nothing else does."""
    from ckptool.discovery.choosing import choose_archive, choose_in_folder

    source = choose_in_folder(finder, folder)
    if source and source.format is None and source.is_one_file:  # A `.pth.tar` may really be a tar.
        return _locate_in_archive(finder, source.name) or source
    if source:
        return source
    if archive := choose_archive(finder, folder):
        notes.note(f"opening {archive}")
        return _locate_file(finder, archive)
    raise _empty_folder_error(finder, folder)


def _locate_file(finder: SourceFinder, path: str) -> Source:
    """Return the checkpoint that a file means when the user names it."""
    store = finder.store
    if os.path.basename(path) == PIPELINE_INDEX_NAME:
        return _locate_pipeline(finder, path)
    if os.path.basename(path) in (CONFIG_NAME, ADAPTER_CONFIG_NAME):
        folder = os.path.dirname(path) or "."
        return _locate_folder(finder, folder)
    if is_index_name(path):
        return read_indexed_source(store, path, finder.wanted_names)
    # The layout comes before the content, since a part of a checkpoint may look like a whole of another format.
    if source := finder.find_by_layout(path):
        return source
    probe = Probe(File(store, path))
    format = registry.detect_format(probe)
    if format and path.endswith(".zip"):
        from ckptool.discovery.archives import is_zipped_folder

        format = None if is_zipped_folder(probe, format) else format
    if format:
        return _locate_file_or_its_set(finder, path, format)
    from ckptool.discovery.pointers import follow_state_file

    if source := follow_state_file(finder, path):
        if not any(path.endswith(format.companion_suffixes) for format in registry.iter_formats()):
            notes.note(f"{path}: opening {source.name}")
        return source
    if source := _locate_in_archive(finder, path):
        return source
    if starts_like_index(probe.head):
        return read_indexed_source(store, path, finder.wanted_names)
    if finder.any_format:
        return single_file_source(store, path, None)
    raise registry.unknown_format_error(probe)


def _locate_file_or_its_set(finder: SourceFinder, path: str, format: Format) -> Source:
    """Return the file alone, unless it is a shard of a format whose shards do not stand alone."""
    folder, name = os.path.split(path)
    whole = finder.list_folder(folder).find_set_containing(name)
    if whole and not format.shards_stand_alone:
        return whole
    if whole and len(whole.shards) > 1:
        notes.note(f"{path} is one of {len(whole.shards)} shards; to open them all, name {whole.name}")
    return single_file_source(finder.store, path, format)


def _locate_pipeline(finder: SourceFinder, index_path: str) -> Source:
    """Return the diffusers pipeline whose `model_index.json` the user has named."""
    from ckptool.discovery.pipelines import find_pipeline

    pipeline = find_pipeline(finder, os.path.dirname(index_path))
    if pipeline is None:
        raise MissingError("none of the pipeline's parts has weights", path=index_path, hint="Download them.")
    notes.note(f"opening {index_path}, {pipeline.description}")
    return replace(pipeline.source, name=index_path)


def _locate_in_archive(finder: SourceFinder, path: str) -> Source | None:
    """Return the checkpoint in the archive at `path`, or None if that is no archive or the caller will open it."""
    store = None if finder.any_format else open_as_archive(finder.store, path)
    if store is None:
        return None
    from ckptool.discovery.archives import explain_failure, find_top_folder

    try:
        if store.tree.lone_name:
            member = posixpath.join(path, store.tree.lone_name)
            return replace(_locate_compressed_file(finder.within(store), member), name=path)
        return locate(store, find_top_folder(store, path), has_join_rules=finder.has_join_rules)
    except (CorruptError, MissingError, NotFoundError, UnsupportedError) as error:
        raise explain_failure(store, error) from None


def locate_archive_match(finder: SourceFinder, path: str) -> Source | None:
    """Return the checkpoint in an archive that is one of several. A damaged one fails only when it is opened."""
    try:
        return _locate_in_archive(finder, path) if finder.store.is_file(path) else None
    except NotFoundError:
        return None
    except (CorruptError, MissingError, UnsupportedError):
        return single_file_source(finder.store, path, None)


def _locate_compressed_file(finder: SourceFinder, path: str) -> Source:
    """Return the checkpoint that a lone compressed file is."""
    store = finder.store
    format = registry.detect_format(Probe(File(store, path)))
    if format is None:
        return _locate_file(finder, path)
    shard = ShardName.parse(os.path.basename(path))
    if shard and shard.total > 1:
        archive = os.path.dirname(path)
        pattern = posixpath.join(os.path.dirname(archive), shard.set_pattern + os.path.splitext(archive)[1])
        notes.note(f"{archive} is one of {shard.total} shards; to open them all, name {pattern}")
    return single_file_source(store, path, format)


def _empty_folder_error(finder: SourceFinder, folder: str) -> CkptoolError:
    """Return the error for a folder in which the search found nothing, saying what it could not see."""
    store = finder.store
    from ckptool.discovery.walk import MAX_DEPTH
    from ckptool.formats.foreign import diagnose_foreign_folder

    if refusal := store.access_error(folder):
        return refusal
    names = finder.list_folder(folder).names
    if foreign := diagnose_foreign_folder(store, folder, names):
        return foreign
    hint = None
    if not store.can_list(folder):
        hint = _NO_LISTING_HINT
    elif any(store.is_folder(posixpath.join(folder, name)) for name in names):
        hint = f"Only {MAX_DEPTH} levels of subfolders are searched, so name a deeper folder if it lies further down."
    kind = "archive" if store.archive_path == store.normalise(folder) else "folder"
    return NotFoundError(f"this {kind} holds no checkpoint", path=folder, hint=hint)


def _not_found_error(finder: SourceFinder, path: str, cause: str) -> CkptoolError:
    """Return the error for a name that means nothing, with the closest name in its folder as a hint."""
    store = finder.store
    import difflib

    folder, name = os.path.split(path)
    if store.is_remote:
        cause = f"not found: {cause}"
        if refusal := store.access_error(path):
            return refusal
        if not store.can_list(store.parent(path)):
            names_a_file = path.endswith((INDEX_EXTENSION, *registry.checkpoint_suffixes()))
            return NotFoundError(cause, path=path, hint=None if names_a_file else _NO_LISTING_HINT)
    names = finder.list_folder(folder).names
    if name in names:
        return MissingError("it is a link to a file that is missing", path=path, hint="Download it again.")
    closest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {posixpath.join(folder, closest[0])}?" if closest else None
    return NotFoundError(cause, path=path or '""', hint=hint)
