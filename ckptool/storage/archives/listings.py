"""Keeps the listings of compressed files, since each takes a whole pass and one job may make several stores."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from ckptool.storage.archives.tree import Tree

compressed_listings: WeakValueDictionary[Hashable, Tree] = WeakValueDictionary()
"""A listing is found by its file's path and identity, for as long as any store or checkpoint uses it."""
