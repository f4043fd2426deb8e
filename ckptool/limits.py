"""These limits bound how much a file may claim, so that a damaged or hostile one cannot exhaust memory or time.

Each limit lies well above real use, and is checked before the work that it bounds.
"""

from ckptool.errors import UnsupportedError

MAX_HEADER_BYTES = 1_000_000_000
"""This bounds a table of contents: a safetensors or GGUF header, a TensorFlow index or listing, a shard index, Orbax's
JSON, or a manifest."""
MAX_PICKLE_BYTES = 512 * 1024**2
"""This bounds a pickle, not counting the arrays in it."""
MAX_NPY_HEADER_BYTES = 256 * 1024
"""This bounds the header of an `.npy` array."""
MAX_DOCUMENT_BYTES = 64 * 1024**2
"""This bounds text beside the tensors: a `checkpoint` file, a Keras configuration, TorchScript, an Orbax JSON item."""
MAX_SETTINGS_BYTES = 32 * 1024**2
"""This bounds a file of settings, such as `config.json`. One with ImageNet's 21,841 labels has 2 MB."""
MIN_BYTES_PER_JSON_VALUE = 10
"""This bounds the values in JSON, after `JSON_ALLOWANCE_VALUES`. Each takes up to 100 bytes once it is parsed."""
JSON_ALLOWANCE_VALUES = 1_000_000
MAX_EXPRESSION_SECONDS = 1.0
"""This bounds the processor time for which the regular expressions of one file of settings may backtrack."""
MAX_EXPRESSION_CHARACTERS = 1_000_000
"""This bounds one such expression, with its counted repeats written out."""
MAX_TEXT_BYTES = 1024**2
"""This bounds one string in the metadata of a pickle or of msgpack. Of a longer one, only the size is shown."""

MAX_TENSORS = 5_000_000
"""This bounds the tensors in one file. Stored slices, GGUF keys and the items of a msgpack tree count too."""
MAX_CHUNKS = 20_000_000
"""This bounds the keys of an Orbax or zarr store."""
MAX_SHARDS = 99_999
"""This bounds the files of one sharded checkpoint."""
MAX_RANK = 64
"""This bounds the axes of a tensor. It is NumPy's own limit."""
MAX_VALUES = 2**56
"""This bounds the product of a shape's sizes other than 0. NumPy counts even an empty array's bytes, in 63 bits."""

MAX_DEPTH = 200
"""This bounds the nesting of containers, groups and metadata."""
MAX_LINK_HOPS = 16
"""This bounds the links that are followed for one name, in HDF5 or an archive. It is the HDF5 library's own limit."""
MAX_VIRTUAL_DEPTH = 8
"""This bounds a chain of HDF5 virtual datasets whose sources are virtual too."""

MAX_KEY_BYTES = 65_535
"""This bounds a GGUF or ONNX name, or one key of a msgpack map."""
MAX_NAME_BYTES = 256 * 1024**2
"""This bounds the sum of the names in a msgpack tree or an HDF5 file, where a key recurs in every name below it."""
MAX_NAME_RATIO = 200
"""Each byte of a pickle or of a TensorFlow table may expand to this many bytes of names."""
NAME_ALLOWANCE_BYTES = 20_000_000
"""The names of a pickle may take this many bytes more than `MAX_NAME_RATIO` allows."""
MAX_EXTRA_PATHS = 100_000
"""This bounds the names that links add to an HDF5 file, and the sources that its virtual datasets add."""

# One stored byte may decompress to this many. The first three are the most that each codec can achieve.
MAX_SNAPPY_RATIO = 32
MAX_DEFLATE_RATIO = 1032
MAX_ZSTD_RATIO = 32768
MAX_PICKLE_RATIO = 50
"""This applies to a compressed pickle after its first MiB, and to a compressed header after `MAX_DOCUMENT_BYTES`."""
MAX_ARCHIVE_RATIO = 200
"""This applies to the files in an archive, through all its levels, after `ARCHIVE_ALLOWANCE_BYTES`."""
ARCHIVE_ALLOWANCE_BYTES = 256 * 1024**2

MAX_ARCHIVE_MEMBERS = 100_000
"""This bounds the files, links and folders of an archive that is opened as a folder."""
MAX_ARCHIVE_DEPTH = 3
"""This bounds the nesting of archives in archives."""
MAX_TAR_HEADER_BYTES = 32 * 1024
"""This bounds the headers of one member of a tar archive, with its long name and its attributes."""

MAX_UNSTORED_BYTES = 1024**3
"""This bounds the values of one tensor that have no stored bytes, such as a view's repeats or an HDF5 fill value."""
MAX_UNSTORED_CHUNKS = 1_000_000
"""This bounds the chunks of one tensor that its shape calls for, but that are not stored."""
MAX_OMITTED_BYTES = 64 * 1024**3
"""This bounds the chunks of zeros that Orbax left out of one array, which may be all of a fresh optimizer's state.
It also bounds the dense values of a sparse tensor that is read whole."""


def require_within(count: int, limit: int, what: str, path: str) -> None:
    """Raise `UnsupportedError` if the file at `path` has more than `limit` of `what`, a plural such as "tensors"."""
    if count > limit:
        raise limit_error(count, limit, what, path)


def limit_error(count: int, limit: int, what: str, path: str) -> UnsupportedError:
    """Return the error that `require_within` raises, for a caller that keeps it until a tensor is read."""
    return UnsupportedError(f"it has {count} {what}, and ckptool's limit is {limit}", path=path)
