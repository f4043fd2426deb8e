"""This module follows the links in an HDF5 file. The library would open any file that a link names, unchecked."""

from __future__ import annotations

import os
import posixpath

import h5py

from ckptool import limits
from ckptool.errors import MissingError, UnsupportedError
from ckptool.formats.hdf5.container import Container, Node
from ckptool.storage import pathnames
from ckptool.storage.files import File


class FileLimitError(UnsupportedError):
    """A file goes over a limit as a whole. Unlike other errors, this one ends the listing."""


class LinkResolver:
    """Follows the links of one HDF5 file, and keeps in `files` every file that they have led to."""

    def __init__(self, file: File, main: Container) -> None:
        self._store = file.store
        self.files = {file.path: file}
        self._containers = {main.path: main}
        self._extra_paths = 0

    def count_extra_path(self, path: str) -> None:
        """Count one more way to an object, and raise at the limit. A small file can have exponentially many."""
        self._extra_paths += 1
        if self._extra_paths > limits.MAX_EXTRA_PATHS:
            cause = f"its links make over {limits.MAX_EXTRA_PATHS} more names, which is the limit"
            raise FileLimitError(cause, path=path)

    def find_file(self, container: Container, name: str, raw: bool = False) -> File:
        """Return the file that `container` refers to by `name`. `raw` says that its bytes will be taken as values.

        As in the library, an absolute name that leads nowhere is looked for beside the container.
        """
        if pathnames.is_anchored(name) and not (self._store.may_follow(name) and self._store.exists(name)):
            name = os.path.basename(name)
        path = self._store.resolve_reference(container.path, name, raw=raw)
        if path not in self.files:
            self.files[path] = File(self._store, path)
        return self.files[path]

    def open_root(self, container: Container, name: str) -> Node:
        """Return the root group of the file that `container` refers to by `name`, in which `.` is itself."""
        if name != ".":
            file = self.find_file(container, name)
            if file.path not in self._containers:
                file.require_range(0, 1)
                self._containers[file.path] = Container(file)
            container = self._containers[file.path]
        return Node(container, container.root)

    def follow_link(self, group: Node, name: bytes, followed: list[bytes] | None = None) -> Node | None:
        """Return what the link `name` in `group` leads to, or None if it loops, or dangles within its file.

        `followed` gathers all the links that one name leads through.
        """
        if followed is None:
            followed = []
        links = group.item.id.links
        if len(followed) > limits.MAX_LINK_HOPS or not links.exists(name):
            return None
        link = links.get_info(name)
        if link.type == h5py.h5l.TYPE_HARD:
            group.container.stream.check_object(address=link.u)
            return Node(group.container, group.item[name])
        followed.append(name)
        if link.type == h5py.h5l.TYPE_EXTERNAL:
            file_name, target = links.get_val(name)
            root = self.open_root(group.container, os.fsdecode(file_name))
            node = self.follow_path(root, target, followed)
            if node is None and len(followed) <= limits.MAX_LINK_HOPS:
                cause = f'a link leads to "{os.fsdecode(target)}" in this file, which has no such name'
                raise MissingError(cause, path=root.container.path, hint="The files may come from different saves.")
            return node
        if link.type == h5py.h5l.TYPE_SOFT:
            return self.follow_path(group, links.get_val(name), followed)
        return None

    def follow_path(self, start: Node, path: bytes, followed: list[bytes] | None = None) -> Node | None:
        """Return the object at `path`, which counts from `start` unless it is absolute, or None if there is none."""
        if followed is None:
            followed = []
        node = Node(start.container, start.container.root) if posixpath.isabs(path) else start
        for name in path.split(b"/"):
            if name in (b"", b"."):
                continue
            if not isinstance(node.item, h5py.Group):
                return None
            child = self.follow_link(node, name, followed)
            if child is None:
                return None
            node = child
        return node
