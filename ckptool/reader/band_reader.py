"""Lets the blocks of one run share their bands, and drops each band once it has served them."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ckptool import notes
from ckptool.assembly.piece_reads import Hit
from ckptool.kernels.reordering import make_empty
from ckptool.reader.band import Band, CrcsOfPieces
from ckptool.reader.band_plan import BandPart, Traversal
from ckptool.storage.read_context import get_run_object
from ckptool.tables.table import Entry
from ckptool.tensors.boxes import find_index
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Region, region_shape

_MAX_IDLE_BANDS = 4
"""A diff that passes from one band to the next needs this many. Older ones were left unfinished, as by an error."""


class _BandCache:
    """The bands that one run is reading. Any thread may use it, and it is freed with the run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bands: OrderedDict[Hashable, tuple[Entry, Band]] = OrderedDict()
        """A key has the id of an entry, which is kept so that no other can take that id."""
        self._borrowers: Counter[Hashable] = Counter()
        self._has_warned = False

    def borrow(self, key: Hashable, entry: Entry, make_band: Callable[[], Band]) -> Band:
        """Return the band that `key` names, which is made if need be. It is kept at least until it is given back."""
        with self._lock:
            if key not in self._bands:
                self._bands[key] = (entry, make_band())
            self._bands.move_to_end(key)
            self._borrowers[key] += 1
            _, band = self._bands[key]
            return band

    def give_back(self, key: Hashable, band: Band, served_values: int) -> None:
        """Count the values that a block has taken from a band, and drop the band if they were its last."""
        with self._lock:
            self._borrowers -= Counter([key])
            band.unserved_values -= served_values
            if band.unserved_values <= 0:
                self._bands.pop(key, None)
            idle_keys = [other for other in self._bands if other not in self._borrowers]
            for old_key in idle_keys[:-_MAX_IDLE_BANDS]:
                del self._bands[old_key]
            if band.disk_error and not self._has_warned:
                self._has_warned = True
                notes.warn(
                    f"cannot use a temporary file ({band.disk_error.strerror or band.disk_error}), so this "
                    "will be slow; point TMPDIR at a folder with room"
                )


class BandReader:
    """Reads one block by way of its bands. Blocks share bands if they have the same entry, side and traversal."""

    def __init__(
        self, traversal: Traversal, find_pieces: Callable[[Region], list[Hit]], *, entry: Entry, side: int, verify: bool
    ) -> None:
        self._traversal = traversal
        self._find_pieces = find_pieces
        self._entry = entry
        self._side = side
        self._verify = verify

    def read(self, region: Region, parts: Sequence[BandPart], dtype: np.dtype[Any]) -> tuple[Array, CrcsOfPieces]:
        """Return the values in `region`, laid out in the order of the traversal, and the CRCs that go with them."""
        values = make_empty(region_shape(region), dtype, self._traversal.axes)
        crcs: CrcsOfPieces = {}
        for part in parts:
            self._read_part(values[find_index(part.region, region)], part, crcs)
        return values, crcs

    def _read_part(self, values: Array, part: BandPart, crcs: CrcsOfPieces) -> None:
        def make_band() -> Band:
            return Band(self._traversal, part.band, self._find_pieces(part.band), verify=self._verify)

        cache = get_run_object(_BandCache)
        key = (id(self._entry), self._side, self._traversal, part.band, self._verify)
        band = cache.borrow(key, self._entry, make_band)
        try:
            band.read_into(values, part.region, crcs)
        finally:
            cache.give_back(key, band, values.size)
