"""Recognises the containers of torch.save by their content."""

from collections.abc import Iterable

from ckptool.formats.detection import Probe
from ckptool.patterns import compile_lazily
from ckptool.storage.sources import ByteSource

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
"""The number in the first pickle of the legacy container."""
PICKLE_MEMBER = compile_lazily(r"([^/]*/)?data\.pkl")
"""The name of the zip member that holds the pickle."""

_PICKLED_LEGACY_MAGICS = (b"\x8a\x0a" + LEGACY_MAGIC.to_bytes(10, "little"), b"L%dL\n" % LEGACY_MAGIC)
"""The number is binary from pickle protocol 2 on, and decimal before."""
_FIRST_MEMBER = compile_lazily(rb"[^/]+/(data\.pkl|data/\d+)")
"""torch.save writes the pickle first, and TorchScript a storage."""
_FIRST_PT2_MEMBER = compile_lazily(rb"[^/]+/data/(weights|aotinductor)/.+|serialized_exported_program\.json")
"""A `.pt2` archive starts with a weight, a compiled file or the graph."""
_FIRST_GRAPH_MEMBER = compile_lazily(rb"[^/]+/models/[^/]+\.json")
"""torch 2.8 writes the graph first, under a name that other archives could have too."""
_PT2_MEMBER = compile_lazily(
    r"(?P<folder>([^/]*/)?)(archive_format|serialized_exported_program\.json|data/aotinductor/.+)"
)
"""Every `.pt2` archive has a member with such a name."""
_TAR_MEMBERS = (b"sys_info\0", b"pickle\0", b"tensors\0", b"storages\0")
_HEAD_BYTES = 512
_PAX_RECORD_BYTES = 1024
_TAR_NAME_BYTES = 16


def is_torch_file(probe: Probe) -> bool:
    """Return whether a file is in one of torch's containers, even if it is cut short."""
    head = probe.head
    if not head.startswith(ZIP_MAGIC):
        is_legacy = any(magic in head[:32] for magic in _PICKLED_LEGACY_MAGICS)
        return is_legacy or _is_tar_header(probe.file, head)
    first_name = _get_first_member_name(head)
    if _FIRST_MEMBER.fullmatch(first_name) or _FIRST_PT2_MEMBER.fullmatch(first_name):
        return True
    # An archive that was zipped again has its members in any order.
    names = probe.zip.members if probe.zip else {}
    return any(PICKLE_MEMBER.fullmatch(name) for name in names) or find_pt2_folder(names) is not None


def find_pt2_folder(member_names: Iterable[str]) -> str | None:
    """Return the top folder of a `.pt2` archive with its slash, which may be empty, or None for another archive."""
    for name in member_names:
        if match := _PT2_MEMBER.fullmatch(name):
            return match["folder"]
    return None


def starts_like_pt2(file: ByteSource) -> bool:
    """Return whether the first member of a zip archive is one with which a `.pt2` archive starts."""
    name = _get_first_member_name(file.read(0, min(file.size, _HEAD_BYTES)))
    return bool(_FIRST_PT2_MEMBER.fullmatch(name) or _FIRST_GRAPH_MEMBER.fullmatch(name))


def is_tar_container(file: ByteSource) -> bool:
    """Return whether a file is in the tar container of the earliest torch releases."""
    return _is_tar_header(file, file.read(0, min(file.size, _HEAD_BYTES)))


def _get_first_member_name(head: bytes) -> bytes:
    """Return the name in the local header with which a zip archive starts."""
    name_bytes = int.from_bytes(head[26:28], "little")
    return head[30 : 30 + name_bytes]


def _is_tar_header(file: ByteSource, head: bytes) -> bool:
    """Return whether `head`, the start of `file`, opens a tar archive whose first member is one of torch's."""
    # A zip archive or a pickle may have the magic bytes of tar at their offset by chance.
    if head[257:262] != b"ustar" or head.startswith((b"PK", b"\x80")):
        return False
    if head.startswith(b"././@PaxHeader") and file.size > _PAX_RECORD_BYTES + _TAR_NAME_BYTES:
        head = file.read(_PAX_RECORD_BYTES, _TAR_NAME_BYTES)
    return head.startswith(_TAR_MEMBERS)
