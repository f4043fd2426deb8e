"""Computes digests of tensors, which are the same in any format and sharding.

A tensor's raw bytes are cut into leaves of `LEAF_BYTES`. Its digest is the BLAKE3 hash of the BLAKE3 hashes of its
leaves, joined. So the leaves can be hashed on many threads, and a digest can be saved half done.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Annotated

import msgspec
from blake3 import blake3

from ckptool.kernels.reordering import make_contiguous
from ckptool.tensors.dtypes import Array, raw_bytes

LEAF_BYTES = 4 * 1024 * 1024
"""Saved manifests depend on this size, so it cannot change."""

_HexHashes = Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-f]{64})*+\Z")]
_Base64 = Annotated[str, msgspec.Meta(pattern=r"\A(?:[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/][A-Za-z0-9+/=]|==))*+\Z")]


class Digest(msgspec.Struct, frozen=True):
    """The digest of the blocks of a tensor that have been read so far. States save its fields by name."""

    leaves: _HexHashes = ""
    """The hashes of the finished leaves, in hexadecimal and joined."""
    pending: _Base64 = ""
    """The bytes of an unfinished leaf. Only strings leave any, since their blocks may end anywhere."""

    def with_block(self, hashed_block: str | bytes) -> Digest:
        """Return the digest after one more block, given what `hash_block` returned for it."""
        if isinstance(hashed_block, str):
            return Digest(self.leaves + hashed_block)
        data = base64.b64decode(self.pending) + hashed_block
        finished_bytes = len(data) - len(data) % LEAF_BYTES
        leaf_starts = range(0, finished_bytes, LEAF_BYTES)
        new_leaves = "".join(blake3(data[start : start + LEAF_BYTES]).hexdigest() for start in leaf_starts)
        return Digest(self.leaves + new_leaves, base64.b64encode(data[finished_bytes:]).decode())

    def hexdigest(self) -> str:
        """Return the final digest in hexadecimal, taking any pending bytes as the last leaf."""
        last_leaf = blake3(base64.b64decode(self.pending)).digest() if self.pending else b""
        return blake3(bytes.fromhex(self.leaves) + last_leaf).hexdigest()


def hash_block(parts: Sequence[Array]) -> str | bytes:
    """Return the hexadecimal hash of one leaf of numbers, which `parts` hold one after another.

    Blocks of strings do not line up with leaves, so for those return the bytes that `Digest.with_block` is to hash.
    """
    if not parts:
        return ""
    if parts[0].dtype == object:
        return b"".join(_encode_strings(part) for part in parts)
    hasher = blake3()
    for part in parts:
        hasher.update(raw_bytes(make_contiguous(part)))
    return hasher.hexdigest()


def digest_concatenated(values: Array, sizes: Sequence[int]) -> list[str]:
    """Return the digest of each tensor of numbers that lies in the flat `values`. Each must fit into one leaf."""
    data = bytes(raw_bytes(values))
    digests = []
    start = 0
    for size in sizes:
        stop = start + size * values.itemsize
        digests.append(blake3(blake3(data[start:stop]).digest()).hexdigest())
        start = stop
    return digests


def _encode_strings(strings: Array) -> bytes:
    """Join strings, each after its length in eight bytes."""
    return b"".join(len(string).to_bytes(8, "little") + string for string in strings.flat)
