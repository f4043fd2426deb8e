"""Plain pickles, beyond what the contract suite asks of every format."""

import io
import os
import pickle
import pickletools
import struct
import tracemalloc
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, cut
from tests.support.files import save
from tests.support.pickles import Call, Named, dump, split_paddle_state

MATRIX = np.arange(6000, dtype=np.float32).reshape(100, 60)
LOAD_FROM_BYTES = "torch.storage._load_from_bytes"


def get_storage_file():
    """Return the torch.save file as which torch pickled the first storage of a fixture."""
    data = Path(Case("pickle-torch").path).read_bytes()
    start = data.index(b"\x80\x02\x8a\x0a")
    return data[start : start + struct.unpack_from("<I", data, start - 4)[0]]


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_arrays_and_values(tmp_path, protocol):
    state = {"w": MATRIX, "t": MATRIX.T, "tied": MATRIX, "many": [MATRIX[n] + 1 for n in range(100)], "step": 7}
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(state, protocol))
    checkpoint = ckptool.open(tmp_path / "m.pkl")
    assert_same(checkpoint["w"][3:90:7, ::-1], MATRIX[3:90:7, ::-1])
    assert_same(checkpoint["t"][...], MATRIX.T)
    assert_same(checkpoint["many.99"][...], MATRIX[99] + 1)
    assert ckptool.ls(checkpoint, "w")[0].shares_with == "tied"
    assert ckptool.info(checkpoint).training.step == 7


@pytest.mark.parametrize("rows", [1, 100])
def test_the_strings_of_python_2_are_names_and_values(tmp_path, rows):
    data = MATRIX[:rows].tobytes()
    dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    state = b"(K\x01K%cK\x3c\x86%s\x89T%s%stb" % (rows, dtype, struct.pack("<I", len(data)), data)
    (tmp_path / "m.pkl").write_bytes(b"\x80\x02}U\x07conv1_w" + empty + state + b"s.")
    assert_same(ckptool.open(tmp_path / "m.pkl")["conv1_w"][...], MATRIX[:rows])


@pytest.mark.parametrize("compress", [bytes, zlib.compress], ids=["plain", "zlib"])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_memory_does_not_grow_with_an_array(tmp_path, protocol, compress):
    values = np.tile(MATRIX, (1000, 1))
    (tmp_path / "m.pkl").write_bytes(compress(pickle.dumps({"w": values}, protocol)))
    ckptool.open(Case("pickle-protocol2").path)["model.mask"][...]  # This imports the modules.
    tracemalloc.start()
    try:
        assert_same(ckptool.open(tmp_path / "m.pkl")["w"][-2:], values[-2:])
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["plain", "zlib", "npy", "second", "in a storage"])
def test_nothing_is_run_and_danger_is_warned_of(tmp_path, caplog, kind):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    data = pickle.dumps({"w": MATRIX, "marker": Marker()})
    np.save(npy := io.BytesIO(), {"w": MATRIX, "marker": Marker()})
    contents = {
        "plain": data,
        "zlib": zlib.compress(data),
        "npy": npy.getvalue(),
        "second": pickle.dumps({}) + data,
        "in a storage": Path(dump(tmp_path / "m", Call(LOAD_FROM_BYTES, data))).read_bytes(),
    }
    (tmp_path / "m").write_bytes(contents[kind])
    report = ckptool.info(tmp_path / "m").pickle
    assert "posix.mkdir" in report.dangerous and not report.weights_only
    assert "dangerous pickle: it names posix.mkdir" in caplog.text
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("name", ["torch", "torch-protocol2", "joblib", "haiku", "paddle", "npy"])
def test_ordinary_pickles_are_not_warned_of(name):
    assert ckptool.info(Case(f"pickle-{name}").path).pickle.dangerous == []


def test_torchs_loader_of_storages_is_dangerous_unless_its_argument_was_read(tmp_path):
    storage = get_storage_file()
    sound = Call(LOAD_FROM_BYTES, storage)
    assert ckptool.info(dump(tmp_path / "sound.pkl", sound)).pickle.dangerous == []
    others = [
        Named(LOAD_FROM_BYTES),
        Call(LOAD_FROM_BYTES, Call("zlib.decompress", zlib.compress(storage))),
        Call(LOAD_FROM_BYTES, Call("_codecs.encode", storage.decode("latin-1"), "cp037")),
    ]
    for number, other in enumerate(others):
        assert ckptool.info(dump(tmp_path / f"{number}.pkl", [sound, other])).pickle.dangerous == [LOAD_FROM_BYTES]


def test_an_array_of_joblibs_hides_no_instructions(tmp_path):
    hidden = b"cposix\nsystem\n0"
    attributes = pickle.dumps({"shape": (len(hidden),), "order": "C", "dtype": np.dtype("u1")}, 2)[2:-1]
    wrapper = b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81" + attributes + b"b"
    (tmp_path / "m.pkl").write_bytes(wrapper + hidden + b".")
    assert ckptool.open(tmp_path / "m.pkl")["m"][...].tobytes() == hidden
    assert ckptool.info(tmp_path / "m.pkl").pickle.dangerous == ["posix.system"]


def test_pickles_in_a_row_are_numbered_and_a_cut_one_is_reported(tmp_path):
    (tmp_path / "m.pkl").write_bytes(b"".join(pickle.dumps({"w": MATRIX + n}) for n in range(3)))
    assert_same(ckptool.open(tmp_path / "m.pkl")["2.w"][...], MATRIX + 2)
    cut(tmp_path / "m.pkl", -100)
    assert list(ckptool.open(tmp_path / "m.pkl")) == ["0.w", "1.w"]
    assert "cut short" in str(ckptool.open(tmp_path / "m.pkl").problems[0])


def test_values_outside_the_file_are_refused(tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"w": MATRIX}, 5, buffer_callback=lambda buffer: None))
    with pytest.raises(ckptool.UnsupportedError, match="buffer_callback"):
        ckptool.open(tmp_path / "m.pkl")


@pytest.mark.parametrize("finish", [bytes, pickletools.optimize], ids=["memo", "no memo"])
@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (MATRIX, "download"),
        ([MATRIX], "0"),
        ((3, 0.5, None, True, MATRIX), "4"),
        (("name", MATRIX), "1"),
        (OrderedDict(w=MATRIX), "w"),
        ({"a": {"b": MATRIX}}, "a.b"),
    ],
    ids=["array", "list", "numbers first", "text first", "object", "dict"],
)
def test_the_oldest_protocols_are_known_by_their_content(tmp_path, value, name, protocol, finish):
    (tmp_path / "download").write_bytes(finish(pickle.dumps(value, protocol)))
    assert_same(ckptool.open(tmp_path / "download")[name][...], MATRIX)


@pytest.mark.parametrize("protocol", [0, 1])
def test_old_pickles_in_a_row_may_start_with_a_number(tmp_path, protocol):
    (tmp_path / "m.pkl").write_bytes(b"".join(pickle.dumps(value, protocol) for value in (7, "name", [MATRIX])))
    assert_same(ckptool.open(tmp_path / "m.pkl")["2.0"][...], MATRIX)


@pytest.mark.parametrize(
    "text",
    ["cat\ndog\np1\n", "(lp is a printer)\n", "I1\n.", "cnumpy\n", "} else {\n", "(S)he\np1\n", "Vocab\np0\n(a)"],
)
def test_text_is_not_taken_for_a_pickle(tmp_path, text):
    (tmp_path / "notes").write_text(text + "and so on\n")
    with pytest.raises(ckptool.UnsupportedError, match="unknown format"):
        ckptool.open(tmp_path / "notes")


def spell_as_python_2(values, count):
    """The pickle of protocol 0 that Python 2 writes for a dict with an array of `count` bytes."""
    empty = "cnumpy.core.multiarray\n_reconstruct\np3\n(cnumpy\nndarray\np4\n(I0\ntS'b'\ntRp5\n"
    dtype = "cnumpy\ndtype\np6\n(S'u1'\nI0\nI1\ntRp7\n(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
    return f"(dp1\nS'w'\np2\n{empty}(I1\n(I{count}\nt{dtype}I00\nS{repr(values.tobytes())[1:]}\ntbs.".encode()


@pytest.mark.parametrize("count", [1, 300, 1500, 400_000])
@pytest.mark.parametrize("alphabet", [bytes(range(256)), b"\\", b"\\u0x'\n\0"], ids=["all", "backslash", "escapes"])
def test_escapes_of_protocol_0_are_undone_wherever_they_fall(tmp_path, alphabet, count):
    values = np.random.default_rng(0).choice(np.frombuffer(alphabet, np.uint8), count)
    for number, data in enumerate([spell_as_python_2(values, count), pickle.dumps({"w": values}, 0)]):
        (tmp_path / f"{number}.pkl").write_bytes(data)
        tensor = ckptool.open(tmp_path / f"{number}.pkl")["w"]
        assert_same(tensor[count // 2 :], values[count // 2 :])
        assert_same(tensor[...], values)


@pytest.mark.parametrize("count", [4999, 5001])
def test_a_text_with_the_wrong_number_of_bytes_is_damage(tmp_path, count):
    (tmp_path / "m.pkl").write_bytes(spell_as_python_2(np.arange(5000).astype(np.uint8), count))
    with pytest.raises(ckptool.CorruptError, match=f"its {count} bytes"):
        ckptool.open(tmp_path / "m.pkl")["w"][...]


def test_the_arrays_of_dill_are_tensors(tmp_path):
    array = Call("dill._dill._create_array", *MATRIX.__reduce__(), None)
    assert_same(ckptool.open(dump(tmp_path / "m.pkl", {"w": array}))["w"][...], MATRIX)


def test_a_tensor_that_paddle_split_is_whole(tmp_path):
    checkpoint = ckptool.open(dump(tmp_path / "m.pdparams", split_paddle_state(MATRIX), 2))
    assert list(checkpoint) == ["w"]
    assert_same(checkpoint["w"][:3, 2:], MATRIX[:3, 2:])


def test_a_nested_tensor_of_paddles_has_the_name_of_its_key(tmp_path):
    path = dump(tmp_path / "m.pdparams", {"model": {"w": Call("builtins.tuple", ("linear_0.w_0", MATRIX))}})
    assert_same(ckptool.open(path)["model.w"][...], MATRIX)


def test_the_modules_of_stylegan_have_their_state_dict_names(tmp_path):
    function = "torch_utils.persistence._reconstruct_persistent_obj"

    def module(parameters, modules):
        state = {"_parameters": parameters, "_buffers": {}, "_modules": modules}
        return Call(function, {"type": "class", "module_src": "import torch", "state": state})

    path = dump(tmp_path / "network-snapshot.pkl", {"G": module({}, {"fc": module({"weight": MATRIX}, {})})})
    assert list(ckptool.open(path)) == ["G.fc.weight"]
    assert ckptool.info(path).pickle.dangerous == [function]


@pytest.mark.parametrize("other", ["gpt.safetensors", "a/b/gpt.safetensors"])
def test_a_folder_means_any_other_model_before_a_pickle(tmp_path, other):
    (tmp_path / other).parent.mkdir(parents=True, exist_ok=True)
    save(tmp_path / other, {"w": MATRIX})
    dump(tmp_path / "model.pkl", {"layer.weight": MATRIX})
    assert ckptool.open(tmp_path).path == str(tmp_path / other)
    assert ckptool.open(f"{tmp_path}/*").format == "safetensors"
    assert ckptool.open(f"{tmp_path}/*.pkl").format == "pickle"


def test_a_pickled_model_comes_before_an_optimizers_file(tmp_path):
    save(tmp_path / "optimizer.safetensors", {"w": MATRIX})
    dump(tmp_path / "model.pkl", {"layer.weight": MATRIX})
    assert ckptool.open(tmp_path).format == "pickle"


def test_a_folder_of_pickles_means_the_one_with_the_model(tmp_path):
    dump(tmp_path / "tokenizer.pkl", {"the": 1})
    with pytest.raises(ckptool.NotFoundError):
        ckptool.open(tmp_path)
    assert ckptool.open(tmp_path / "tokenizer.pkl").metadata["the"] == 1
    dump(tmp_path / "random_states_0.pkl", {"key": MATRIX})
    dump(tmp_path / "R-50.pkl", {"w": MATRIX})
    assert ckptool.open(tmp_path).path == str(tmp_path / "R-50.pkl")


def test_a_run_of_pickles_has_steps(tmp_path):
    for step in (90, 100):
        (tmp_path / f"step_{step}").mkdir()
        dump(tmp_path / f"step_{step}" / "params.pkl", {"w": MATRIX})
    assert ckptool.open(tmp_path).path == str(tmp_path / "step_100/params.pkl")
    assert [row.step for row in ckptool.trend(tmp_path)] == [90, 100]
