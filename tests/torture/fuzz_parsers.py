"""For each parser: inputs made from sound files, with their framing and checksums mended, and what is done with them.

`make` gives the files of an input by name, the one to open first. `use` raises `CkptoolError` or gives an outcome.
"""

import io
import json
import pickle
import pickletools
import struct
import zipfile
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path

import cramjam
import msgspec
import numpy as np

import ckptool
from ckptool.discovery.source import Source
from ckptool.formats.protobuf.wire import read_varint
from ckptool.formats.safetensors import STORED_DTYPES
from ckptool.formats.tensorflow.sstable import SSTable, mask
from ckptool.jobs.verify.manifest import read_manifest
from ckptool.reader.selectors import Selectors
from ckptool.storage.registry import open_file
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.checksums import CRC32C
from ckptool.tensors.dtypes import DTYPES
from ckptool.text import to_json
from tests.support import tensorflow_files
from tests.support.adapters import DIALECT_CASES, AdapterCase
from tests.support.cases import FIXTURES, Case
from tests.support.files import save
from tests.support.pickles import split_paddle_state
from tests.support.quantized_onnx import OnnxCase
from tests.torture.damage_trials import attempt
from tests.torture.fuzz_archives import Gzips, Tars, ZippedFolders
from tests.torture.fuzz_mutations import NUMBERS, mutate_bytes, mutate_items, mutate_text, mutate_tree

CHECKPOINTS = FIXTURES / "checkpoints"
MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3)
ADAPTER_ENDINGS = ("alpha", "diff", "diff_b", "dora_scale", "m", "lora_mid.weight", "lora_a", "hada_t1", "lokr_w2")
STRINGS = np.array([b"", b"ab", b"\xff"], object)


class Parser:
    format = None

    def use(self, path, rng):
        name = self.format or ("torch" if path.endswith(".pt") else "npz")
        checkpoint = ckptool.Checkpoint(Source(path, name, (path,)))
        results = [attempt(lambda: to_json(checkpoint.metadata)), *checkpoint.problems]
        for tensor in rng.sample(list(checkpoint.values()), min(4, len(checkpoint))):
            index = rng.choice([(), (), np.s_[..., ::-2]]) if tensor.ndim else ()
            results.append(attempt(tensor.read, index, verify=True))
        if rng.random() < 0.01:  # the search for the format, and the jobs, cost far more than the parser
            ckptool.ReaderCache.shared().clear()
            for job in (ckptool.scan, ckptool.verify):
                attempt(job, path, run=ckptool.Run(threads=1))
            attempt(ckptool.info, path)
        return "reported" if any(isinstance(each, ckptool.CkptoolError) for each in results) else "read"


def _decode_message(data):
    """Protobuf as a list of (tag, value), with whatever parses as a message taken for one."""
    stream, fields = io.BytesIO(data), []
    try:
        while stream.tell() < len(data):
            tag = read_varint(stream)
            size = read_varint(stream) if tag & 7 in (0, 2) else {1: 8, 5: 4}[tag & 7]
            value = size if tag & 7 == 0 else stream.read(min(size, len(data)))
            fields.append({"tag": tag, "value": _decode_message(value) if tag & 7 == 2 else value})
    except (EOFError, KeyError, ValueError):
        return data
    return fields if _encode_message(fields) == data else data


def _encode_message(fields):
    if not isinstance(fields, list):
        return fields if isinstance(fields, bytes) else b""
    varint, parts = tensorflow_files.varint, []
    for field in (each for each in fields if isinstance(each, dict)):
        tag, value = field.get("tag"), field.get("value")
        data = varint(value) if isinstance(value, int) else _encode_message(value)
        if isinstance(tag, int):
            parts.append(varint(tag) + (varint(len(data)) if tag & 7 == 2 else b"") + data)
    return b"".join(parts)


def encode_table(records, snappy=False, alter=lambda stage, block: block):
    """One block of records. `alter` may change a block before compression or after it, and so before its CRC."""
    data, varint = bytearray(), tensorflow_files.varint

    def add_block(items):
        entries = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in items)
        block = alter("plain", entries + struct.pack("<II", 0, 1))
        stored = alter("stored", bytes(cramjam.snappy.compress_raw(block)) if snappy else block) + bytes([snappy])
        handle = varint(len(data)) + varint(len(stored) - 1)
        data.extend(stored + struct.pack("<I", mask(CRC32C.compute(stored))))
        return handle

    index = [(b"\xff", add_block(sorted(records.items())))]
    footer = varint(0) * 2 + add_block(index)
    return bytes(data) + footer.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


class Tables(Parser):
    """Changes to a record, to a block under its CRC, to compressed bytes under theirs, or to the whole file."""

    def __init__(self, folder):
        self.seeds = []
        halves = {"w": [np.s_[0:1, 0:3], np.s_[1:4, 0:3]]}
        for arrays in ({"w": MATRIX}, {"w": MATRIX.astype("f2")}, {"s": STRINGS}, {"step": np.array(-5)}):
            self._add("model.ckpt", tensorflow_files.save_v1(folder / "seed", arrays, halves), None)
            prefix = tensorflow_files.save_v2(folder / "seed", arrays, halves)
            self._add("model.index", f"{prefix}.index", folder / "seed.data-00000-of-00001")
        objects = CHECKPOINTS / "tf2-objects"
        self._add("model.index", objects / "ckpt.index", objects / "ckpt.data-00000-of-00001")

    def _add(self, name, table, data):
        records = {key: _decode_message(value) for key, value in SSTable(open_file(str(table))).iter_items()}
        self.seeds.append((name, records, data and data.read_bytes()))

    def make(self, rng):
        name, records, data = rng.choice(self.seeds)
        self.format, layer = "tf2" if data else "tf1", rng.choice(["records"] * 5 + ["plain", "stored", "file", "data"])
        while layer == "records" or (layer == "data" and not data):
            records, layer = mutate_tree(records, rng), rng.choice(["records", "", ""])
        records = {key: _encode_message(value) for key, value in records.items()} if isinstance(records, dict) else {}

        def alter(stage, block):
            return mutate_bytes(block, rng) if stage == layer and rng.random() < 0.4 else block

        table = encode_table(records, rng.random() < 0.3, alter)
        files = {name: mutate_bytes(table, rng) if layer == "file" else table}
        return files | (
            {"model.data-00000-of-00001": mutate_bytes(data, rng) if layer == "data" else data} if data else {}
        )


def _zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def _split_operations(data):
    operations = list(pickletools.genops(data))
    stops = [at for _, _, at in operations[1:]] + [operations[-1][2] + 1]
    return [(type(argument), data[at:stop]) for (_, argument, at), stop in zip(operations, stops, strict=True)]


class Pickles(Parser):
    """Operations are swapped for others, mostly of their kind. A zip gets the CRC of its new pickle."""

    def __init__(self, folder):
        self.seeds = []
        self._add_seeds()
        spares = defaultdict(set, {int: {pickle.dumps(number, 2)[2:-1] for number in NUMBERS}})
        for kind, operation in (each for operations, _ in self.seeds for each in operations):
            spares[self._kind_of(kind, operation)].add(operation)
        self.spares = {kind: [(kind, each) for each in sorted(found)] for kind, found in spares.items()}
        self.any = [(None, opcode.code.encode("latin-1")) for opcode in pickletools.opcodes]

    def _add_seeds(self):
        names = ["views", "quantized", "dtensor", "big-endian", "numpy", "numpy-buffers", "module", "script", "sparse"]
        paths = [Case(f"torch-{name}").path for name in names]
        for path in [*paths, str(FIXTURES / "quantized/torchao-pickled/pytorch_model.bin")]:
            archive = ZipArchive(open_file(path))
            members = {key: archive.read(each) for key, each in archive.members.items() if ".debug_pkl" not in key}
            key = next(each for each in members if each.endswith("/data.pkl"))
            self.seeds.append((_split_operations(members[key]), self._in_zip(members, key)))
        legacy = (CHECKPOINTS / "torch-legacy/model.pth.tar").read_bytes()
        stream = io.BytesIO(legacy)
        start, stop = [list(pickletools.genops(stream))[-1][2] + 1 for _ in range(4)][2:]
        self.seeds += [
            (_split_operations(legacy[start:stop]), lambda new: {"model.pt": legacy[:start] + new + legacy[stop:]})
        ] * 8
        dcp = {path.name: path.read_bytes() for path in sorted((CHECKPOINTS / "dcp-tiny").iterdir())}
        self.seeds += [(_split_operations(dcp[".metadata"]), lambda new: dcp | {".metadata": new})] * 6

    @staticmethod
    def _in_zip(members, key):
        return lambda new: {"model.pt": _zipped(members | {key: new})}

    @staticmethod
    def _kind_of(kind, operation):
        return operation[:1] if operation[:1] in b"chq" else kind

    def make(self, rng):
        operations, pack = rng.choice(self.seeds)

        def spares(item):
            return rng.choice([self.spares.get(self._kind_of(*item), self.any)] * 8 + [self.spares[b"h"], self.any])

        data = b"".join(operation for _, operation in mutate_items(operations, rng, spares))
        files = pack(mutate_bytes(data, rng) if rng.random() < 0.1 else data)
        self.format = "dcp" if ".metadata" in files else "torch"
        return files


def _read_files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def _use_model(folder, rng):
    """Describe all that a folder's files make together, and read some of it."""
    ckptool.ReaderCache.shared().clear()
    checkpoint = ckptool.open(folder)
    results = [attempt(lambda: to_json(ckptool.info(checkpoint))), *checkpoint.problems]
    results += [attempt(tensor.read) for tensor in rng.sample(list(checkpoint.values()), min(8, len(checkpoint)))]
    return "reported" if any(isinstance(each, ckptool.CkptoolError) for each in results) else "read"


class Megatron(Pickles):
    """Changes to the pickle of one rank, which is then joined with the others."""

    SAVE = "ranks-megatron/run/iter_0000020"

    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder

    def _add_seeds(self):
        files = _read_files(CHECKPOINTS / self.SAVE)
        for name in files:
            archive = ZipArchive(open_file(str(CHECKPOINTS / self.SAVE / name)))
            members = {key: archive.read(each) for key, each in archive.members.items()}
            key = next(each for each in members if each.endswith("/data.pkl"))
            self.seeds.append((_split_operations(members[key]), partial(self._in_save, files, name, members, key)))

    @staticmethod
    def _in_save(files, name, members, key, new):
        return files | {name: _zipped(members | {key: new})}

    def use(self, path, rng):
        return _use_model(self.folder, rng)


class Pipeline(Megatron):
    """The same for a layer or a stage of DeepSpeed's."""

    SAVE = "stages-tp/global_step2"


class PlainPickles(Parser):
    """Changes to the bytes of each kind of plain pickle, before compression or after it."""

    format = "pickle"

    def __init__(self, folder):
        names = ["protocol2", "torch", "npy", "haiku", "joblib", "joblib-compressed", "paddle"]
        self.seeds = [path.read_bytes() for name in names for path in sorted(Case(f"pickle-{name}").folder.iterdir())]
        self.seeds.append(pickle.dumps(split_paddle_state(MATRIX), 2))

    def make(self, rng):
        data = rng.choice(self.seeds)
        at = rng.randrange(len(data))
        data = data[:at] + mutate_bytes(data[at : at + 40], rng) + data[at + 40 :]
        return {"model.pkl": zlib.compress(data) if rng.random() < 0.1 else data}


class SparseTensors(Parser):
    """Changes to the indices and values of sparse tensors, under mended CRCs."""

    def __init__(self, folder):
        archive = ZipArchive(open_file(Case("torch-sparse").path))
        self.members = {key: archive.read(each) for key, each in archive.members.items()}
        self.storages = [key for key, data in self.members.items() if "/data/" in key and data]

    def make(self, rng):
        changed = {}
        for key in rng.sample(self.storages, rng.choice([1, 8])):
            data = self.members[key]
            changed[key] = (mutate_bytes(data, rng) + data)[: len(data)]
        return {"model.pt": _zipped(self.members | changed)}


def _npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


class Zips(Parser):
    """Changes to the fields of headers, directories and end records, in whole archives and in cut ones."""

    def __init__(self, folder):
        deflated = _zipped({"w.npy": _npy(MATRIX), "b.npy": _npy(MATRIX[0])}, zipfile.ZIP_DEFLATED)
        stored = (CHECKPOINTS / "npz-tiny/weights.npz").read_bytes()
        streamed = (CHECKPOINTS / "torch-big-endian/model.pt").read_bytes()
        seeds = [("model.npz", deflated), ("model.npz", stored), ("model.pt", streamed)]
        self.seeds = [
            (name, data, [at for at in range(len(data)) if data.startswith(b"PK", at)]) for name, data in seeds
        ]

    def make(self, rng):
        name, data, records = rng.choice(self.seeds)
        for at in rng.sample(records, rng.choice([1, 1, 2])):
            record = data[at : at + 72]
            data = data[:at] + (mutate_bytes(record, rng) + record)[: len(record)] + data[at + 72 :]
        return {name: data[: rng.randrange(len(data))] if rng.random() < 0.25 else data}


class Gguf(Parser):
    format = "gguf"

    def __init__(self, folder):
        def text(value):
            return struct.pack("<Q", len(value)) + value

        nested = text(b"nested") + struct.pack("<IIQIQ", 9, 9, 2, 8, 1) + text(b"a") + struct.pack("<IQf", 6, 1, 0.5)
        keys = text(b"general.alignment") + struct.pack("<II", 4, 8) + nested
        self.seeds = [(CHECKPOINTS / f"gguf-split/model-0000{n}-of-00003.gguf").read_bytes() for n in (1, 2)]
        self.seeds.append((CHECKPOINTS / "gguf-big-endian/model.gguf").read_bytes())
        for kind in (0, 2, 10, 12, 14, 20):
            head = (
                b"GGUF" + struct.pack("<IQQ", 3, 1, 2) + keys + text(b"w") + struct.pack("<IQQIQ", 2, 256, 1, kind, 0)
            )
            self.seeds.append(head + bytes(-len(head) % 8) + bytes(range(256)) * 4)

    def make(self, rng):
        data, size = rng.choice(self.seeds), rng.choice([100, 170, 170, 600])
        return {"model.gguf": data[:4] + mutate_bytes(data[4:size], rng) + data[size:]}


class Onnx(Parser):
    """Changes to the tree of messages, with their lengths mended, or to the bytes."""

    format = "onnx"

    def __init__(self, folder):
        models = [Path(Case(f"onnx-{name}").path) for name in ("typed", "graphs", "functions", "external", "quantized")]
        for name in ("text-dynamic-channels", "vision-qdq-channels", "vision-operators-channels", "wide-nbits"):
            models.append(OnnxCase(name).folder / "model.onnx")
        self.seeds = [_decode_message(model.read_bytes()) for model in models]
        self.data = (CHECKPOINTS / "onnx-external/model.onnx_data").read_bytes()

    def make(self, rng):
        tree, changes = rng.choice(self.seeds), rng.choice([0, 1, 1, 2, 4])
        for _ in range(changes):
            tree = mutate_tree(tree, rng)
        data = _encode_message(tree)
        return {"model.onnx": data if changes else mutate_bytes(data, rng), "model.onnx_data": self.data}


class GraphDef(Parser):
    """Changes to the tree of messages, with their lengths mended, or to the bytes."""

    format = "graphdef"

    def __init__(self, folder):
        self.seeds = [_decode_message(Path(Case(f"graphdef-{name}").path).read_bytes()) for name in ("lists", "keras")]

    def make(self, rng):
        tree, changes = rng.choice(self.seeds), rng.choice([0, 1, 1, 2, 4])
        for _ in range(changes):
            tree = mutate_tree(tree, rng)
        data = _encode_message(tree)
        return {"frozen.pb": data if changes else mutate_bytes(data, rng)}


class Tflite(Parser):
    """Changes to aligned numbers, which leave the other offsets right, or to the bytes."""

    format = "tflite"

    def __init__(self, folder):
        self.seeds = [
            Path(Case(f"tflite-{name}").path).read_bytes() for name in ("dtypes", "int8", "sparse", "subgraphs")
        ]

    def make(self, rng):
        data, changes = bytearray(rng.choice(self.seeds)), rng.choice([0, 1, 2, 4, 8])
        for _ in range(changes):
            size = rng.choice([1, 2, 4, 4])
            at = rng.randrange(len(data) // size) * size
            near = int.from_bytes(data[at : at + size], "little") + rng.choice([-4, -1, 1, 4])
            number = rng.choice([near, near, 0, 1, -1, 2**31 - 1, rng.randrange(len(data))])
            data[at : at + size] = (number % 256**size).to_bytes(size, "little")
        return {"model.tflite": bytes(data) if changes else mutate_bytes(bytes(data), rng)}


class Msgpack(Parser):
    """Changes to the tree, with the lengths of extensions mended, or to the bytes."""

    format = "flax"

    def __init__(self, folder):
        def array(values, code=1):
            return {"ext": code, "of": [list(values.shape), values.dtype.name, values.tobytes()]}

        runs = {"0": array(MATRIX[0]), "1": array(MATRIX[1:].ravel())}
        self.seeds = [
            {"params": {"w": array(MATRIX), "b": [array(np.ones((0, 2)))]}, "step": array(np.int32(3), 3)},
            {"w": {"__msgpack_chunked_array__": True, "shape": {"0": 4, "1": 3}, "chunks": runs}},
            {"z": {"ext": 2, "of": [1.0, 2.0]}, "t": {"ext": 4, "of": [array(MATRIX), "text", b"bytes"]}},
        ]

    def _packed(self, value):
        if isinstance(value, dict) and value.keys() == {"ext", "of"} and isinstance(value["ext"], int):
            return msgspec.msgpack.Ext(value["ext"] % 128, msgspec.msgpack.encode(self._packed(value["of"])))
        if isinstance(value, dict):
            return {key: self._packed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._packed, value))
        return min(value, 2**64 - 1) if isinstance(value, int) else value

    def make(self, rng):
        tree, changes = rng.choice(self.seeds), rng.choice([0, 0, 1, 1, 2])
        for _ in range(changes):
            tree = mutate_tree(tree, rng, list(DTYPES))
        data = msgspec.msgpack.encode(self._packed(tree))
        return {"model.msgpack": data if changes else mutate_bytes(data, rng)}


def _mutate_json(value, rng, words=()):
    """As a tree, as text or as bytes."""
    layer = rng.random()
    for _ in range(rng.choice([1, 1, 2, 3]) if layer < 0.6 else 0):
        value = mutate_tree(value, rng, words)
    text = mutate_text(json.dumps(value), rng, words) if 0.6 <= layer < 0.9 else json.dumps(value)
    data = text.encode(errors="surrogatepass")
    return mutate_bytes(data, rng) if layer >= 0.9 else data


class Safetensors(Parser):
    format = "safetensors"

    def __init__(self, folder):
        save(folder / "seed", {"w": MATRIX, "empty": np.ones((0, 2)), "step": np.int64(3)}, {"format": "pt"})
        data = (folder / "seed").read_bytes()
        stop = 8 + int.from_bytes(data[:8], "little")
        self.header, self.data = json.loads(data[8:stop]), data[stop:]

    def make(self, rng):
        header = _mutate_json(self.header, rng, list(STORED_DTYPES))
        length = len(header) if rng.random() < 0.97 else rng.choice(NUMBERS) % 2**64
        return {"model.safetensors": length.to_bytes(8, "little") + header + self.data}


class Zarr(Parser):
    """Changes to the JSON of a group with consolidated metadata, or of its array, in both versions."""

    format = "zarr"
    WORDS = "array group zstd gzip bytes crc32c transpose sharding_indexed v2 default start NaN <f4 |b1 float32 . /"

    def __init__(self, folder):
        self.seeds = []
        consolidated = {"metadata": {"w": {"node_type": "array"}}}
        version3 = {"node_type": "group", "attributes": {"step": 1}, "consolidated_metadata": consolidated}
        for root_name, root, array in [
            ("zarr.json", version3, "zarr-sharded/w.zarr"),
            ("zarr.json", version3, "zarr-version3/weights.zarr/layers/0/blosc"),
            (".zmetadata", {"metadata": {"w/.zarray": {}}}, "zarr-version2/weights/layers/0/zstd"),
        ]:
            files = {root_name: json.dumps(root).encode()}
            for path in sorted(filter(Path.is_file, (CHECKPOINTS / array).rglob("*"))):
                files[f"w/{path.relative_to(CHECKPOINTS / array)}"] = path.read_bytes()
                (folder / "w" / path.relative_to(CHECKPOINTS / array)).parent.mkdir(parents=True, exist_ok=True)
            self.seeds.append(files)

    def make(self, rng):
        files = rng.choice(self.seeds)
        root, *documents = [name for name in files if name.endswith(".json") or ".z" in name]
        name = rng.choice([root, *documents * 4])
        return files | {name: _mutate_json(json.loads(files[name]), rng, self.WORDS.split())}

    def use(self, path, rng):
        return super().use(str(Path(path).parent), rng)


class Npy(Parser):
    WORDS = "f4 f2 f16 c8 b1 i8 u1 U2 U0 S3 S99999999 V2 O M8 True False descr shape"

    def __init__(self, folder):
        records = np.zeros(2, [("a", "u1"), ("b", "f4", (2,))])
        arrays = [MATRIX, MATRIX.T, MATRIX[:0], MATRIX.astype(">U2"), MATRIX.astype("S3").T, records]
        self.seeds = [
            (data[10 : -values.nbytes or None], values.tobytes()) for values in arrays for data in [_npy(values)]
        ]

    def make(self, rng):
        header, values = rng.choice(self.seeds)
        header = mutate_text(header.decode().strip(), rng, self.WORDS.split()).encode(errors="surrogatepass")
        version, width = rng.choice([(1, 2), (2, 4), (3, 4)])
        data = b"\x93NUMPY" + bytes([version, 0]) + len(header).to_bytes(width, "little") + header + values
        return {"model.npy": mutate_bytes(data * rng.choice([1, 2]), rng) if rng.random() < 0.15 else data}


class SelectorTexts:
    TEXTS = ("w[1:3, ::-2]", "layers.*.b[-1, ...]", "a[0][None, 1]", "*", "layers.?.b[()]", "step[...]", "e[:, 1]")

    def __init__(self, folder):
        self.arrays = dict.fromkeys(["w", "a[0]", "layers.2.b", "layers.10.b", "a" * 60], MATRIX)
        self.arrays |= {"step": np.array(3), "e": np.ones((0, 2))}
        self.checkpoint = ckptool.open(save(folder / "seed", self.arrays))

    def make(self, rng):
        self.text = mutate_text(rng.choice(self.TEXTS), rng)
        return {}

    def use(self, path, rng):
        options = rng.choice([(self.text, ())] * 4 + [("*", self.text), ("w", (), self.text.removeprefix("w"))])
        for each in Selectors.of(*options).resolve(self.checkpoint, strict=True):
            assert each.tensor.read_block(each.selection, each.selection.region, False)[0].size == each.selection.size
        return "read"


class Adapters:
    """Changes to the names, shapes and settings of each dialect's adapter, which is then merged and described."""

    NAMES = ("kohya--single", "diffusers-metadata--pipeline", "mlx-experts--mixtral", "mlx-dora--llama")

    def __init__(self, folder):
        self.folder, self.seeds = folder, []
        for case in map(AdapterCase, [*self.NAMES, *(name for name in DIALECT_CASES if name.endswith("layers"))]):
            adapter = ckptool.open(max(case.adapter.glob("*.safetensors")))
            shapes = {name: tensor.shape for name, tensor in adapter.items()}
            settings = adapter.metadata.get("lora_adapter_metadata", "{}")
            config = case.adapter / "adapter_config.json"
            self.seeds.append((case.base, shapes, json.loads(config.read_text() if config.exists() else settings)))

    def make(self, rng):
        self.base, shapes, settings = rng.choice(self.seeds)
        shapes, at = dict(shapes), rng.randrange(len(shapes))
        name = list(shapes)[at]
        shape, text = shapes.pop(name), json.dumps(settings)
        match rng.randrange(5):
            case 0:
                shapes[mutate_text(name, rng, list(shapes)).encode(errors="replace").decode()] = shape
            case 1:
                shapes[f"{name.rsplit('.', rng.choice([1, 2]))[0]}.{rng.choice(ADAPTER_ENDINGS)}"] = shape
            case 2:
                shapes[name] = [rng.choice([0, 1, 2, 3, *shape]) for _ in range(rng.randrange(5))]
            case 3:
                shapes[name], text = shape, _mutate_json(settings, rng).decode(errors="replace")
        is_mlx = "lora_parameters" in settings
        arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        path = save(self.folder / "seed", arrays, {"lora_adapter_metadata": text} if settings and not is_mlx else None)
        files = {"adapters.safetensors": Path(path).read_bytes()}
        return files | ({"adapter_config.json": text.encode()} if is_mlx else {})

    def use(self, path, rng):
        ckptool.ReaderCache.shared().clear()
        to_json(ckptool.info(path))
        merged = ckptool.open(self.base, adapter=path)
        changed = list(merged.catalog().unadapted)
        for name in rng.sample(changed, min(8, len(changed))):
            merged[name].read(())
        return "read"


class Quantized:
    """Changes to a quantized model's config, to the JSON in its metadata or its tensors, or to a tensor's shape."""

    NAMES = ("comfyui-layers", "torchao-flattened", "compressed-ragged", "bitsandbytes-layers")

    def __init__(self, folder):
        self.folder, self.seeds = folder, []
        for source in (FIXTURES / "quantized" / name for name in self.NAMES):
            [path] = source.glob("*.safetensors")
            arrays = {name: tensor.read() for name, tensor in ckptool.open(path, dequantize=False).items()}
            data = path.read_bytes()
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__", {})
            self.seeds.append((arrays, metadata, {each.name: each.read_bytes() for each in source.glob("config.json")}))

    def make(self, rng):
        arrays, metadata, files = map(dict, rng.choice(self.seeds))
        documents = [(files, name) for name in files] * 4
        documents += [(metadata, key) for key, text in metadata.items() if text.startswith(("{", "["))]
        documents += [(arrays, name) for name, values in arrays.items() if values.tobytes().startswith(b'{"')]
        if documents and rng.random() < 0.6:
            owner, key = rng.choice(documents)
            data = _mutate_json(json.loads(owner[key].tobytes() if owner is arrays else owner[key]), rng)
            if owner is arrays:
                arrays[key] = np.frombuffer(data, np.uint8)
            else:
                owner[key] = data if owner is files else data.decode(errors="replace")
        else:
            values = arrays.pop(name := rng.choice(list(arrays)))
            shape = [rng.choice([0, 1, 2, 3, *values.shape * 4]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
            if rng.random() < 0.8:
                arrays[name] = np.zeros(shape, rng.choice([values.dtype, values.dtype, np.float32, np.uint8]))
        seed = Path(save(self.folder / "seed", arrays, metadata))
        return {f"model/{name}": data for name, data in ({"model.safetensors": seed.read_bytes()} | files).items()}

    def use(self, path, rng):
        return _use_model(Path(path).parent, rng)


class Tokenizers:
    """Changes to each kind of tokenizer, which then names a model's untrained tokens."""

    def __init__(self, folder):
        table = np.random.default_rng(0).standard_normal((24, 8), np.float32)
        table[-3:] = 0
        self.model = Path(save(folder / "seed", {"embed": table})).read_bytes()
        texts = [f"t{number}" for number in range(23)]
        numbers = {text: number for number, text in enumerate(texts)}
        added = {"added_tokens": [{"id": 23, "content": "<new>"}]}
        pieces = b"".join(b"\n%c\n%c%s" % (len(text) + 2, len(text), text) for text in map(str.encode, texts))
        self.seeds = [
            {"tokenizer.json": {"model": {"vocab": numbers}, **added}},
            {"tokenizer.json": {"model": {"vocab": [[text, -1] for text in texts]}, **added}},
            {"vocab.json": numbers, "added_tokens.json": {"<new>": 23}},
            {"vocab.txt": "\n".join(texts).encode(), "config.json": {"vocab_size": 24, "initializer_range": 0.01}},
            {"tokenizer.model": pieces, "tokenizer_config.json": {"added_tokens_decoder": {"23": {"content": "<n>"}}}},
        ]

    def make(self, rng):
        seed = rng.choice(self.seeds)
        files = {name: each if isinstance(each, bytes) else json.dumps(each).encode() for name, each in seed.items()}
        name = rng.choice(list(seed))
        files[name] = (mutate_bytes if isinstance(seed[name], bytes) else _mutate_json)(seed[name], rng)
        return {"model.safetensors": self.model} | files

    def use(self, path, rng):
        ckptool.ReaderCache.shared().clear()
        [row] = ckptool.scan(path, rows=True, run=ckptool.Run(threads=1))
        to_json(row)
        assert row.rows.untrained == [(21, 24)], "a tokenizer costs more than the names"
        return "read" if row.rows.tokens else "reported"


class TrainerStates:
    """Changes to a short log of the Trainer's, or to one so long that it is read in pages."""

    def __init__(self, folder):
        self.model = Path(save(folder / "seed", {"w": MATRIX})).read_bytes()
        states = []
        for steps in (range(100, 1001, 100), range(1, 1001)):
            log = [{"epoch": 0.5, "grad_norm": 1.0, "learning_rate": 1e-4, "loss": 9 / n, "step": n} for n in steps]
            states.append({"epoch": 1.0, "global_step": 1000, "log_history": log, "max_steps": 2000})
        self.short_state, self.long_text = states[0], json.dumps(states[1], indent=2).encode()

    def make(self, rng):
        if rng.random() < 0.9:
            data = _mutate_json(self.short_state, rng)
        else:
            data, at = self.long_text, rng.choice([0, rng.randrange(len(self.long_text))])
            data = data[:at] + mutate_bytes(data[at : at + 100], rng) + data[at + 100 :]
        files = {f"run/checkpoint-{step}/model.safetensors": self.model for step in (1000, 500)}
        return files | {"run/checkpoint-1000/trainer_state.json": data}

    def use(self, path, rng):
        ckptool.ReaderCache.shared().clear()
        described = attempt(lambda: to_json(ckptool.info(Path(path).parent)))
        report = ckptool.trend(Path(path).parents[1], run=ckptool.Run(threads=1))
        to_json(report)
        return "reported" if report[-1].loss is None or isinstance(described, ckptool.CkptoolError) else "read"


class Manifests:
    def __init__(self, folder):
        self.path = save(folder / "seed", {"w": MATRIX, "step": np.int64(3)})
        ckptool.verify(self.path, save=folder / "manifest")
        self.lines = list(map(json.loads, (folder / "manifest").read_text().splitlines()))
        self.lines.append(self.lines[1] | {"name": {"base64": "/w=="}, "digest": None, "reads_as": "float32"})

    def make(self, rng):
        lines, at = [json.dumps(line).encode() for line in self.lines], rng.randrange(len(self.lines))
        lines[at] = _mutate_json(self.lines[at], rng, ["w", "step", *DTYPES])
        return {"manifest": b"\n".join(lines)}

    def use(self, path, rng):
        read_manifest(path)
        if rng.random() < 0.05:
            to_json(ckptool.verify(self.path, against=path, run=ckptool.Run(threads=1)))
        return "read"


PARSERS = {
    "tensorflow": Tables,
    "pickle": Pickles,
    "plain-pickle": PlainPickles,
    "sparse": SparseTensors,
    "zip": Zips,
    "zipped-folder": ZippedFolders,
    "tar": Tars,
    "gzip": Gzips,
    "gguf": Gguf,
    "msgpack": Msgpack,
    "onnx": Onnx,
    "graphdef": GraphDef,
    "tflite": Tflite,
    "zarr": Zarr,
    "safetensors": Safetensors,
    "npy": Npy,
    "selectors": SelectorTexts,
    "adapter": Adapters,
    "quantized": Quantized,
    "megatron": Megatron,
    "pipeline": Pipeline,
    "tokenizer": Tokenizers,
    "trainer-state": TrainerStates,
    "manifest": Manifests,
}
