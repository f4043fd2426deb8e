"""`scan --rows` finds the rows that were planted as untrained, and no others."""

import json
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.pipeline.journal import FIRST_VERSION_KEY
from ckptool.pipeline.state_file import StateFile
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.terminal import on_terminal

EMBEDDING = "model.embed_tokens.weight"
WIDTH = 96


def noise(rows, seed=1, width=WIDTH):
    """Return random rows of about length 1."""
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32) / np.float32(width**0.5)


def make_trained(rows=2000):
    """Return rows of various lengths, about 1, around a common mean."""
    return noise(rows, 0) * np.linspace(0.7, 1.3, rows, dtype=np.float32)[:, None] + noise(1, 9)


def plant(table, rows, radius=0.03):
    table[rows] = table.mean(axis=0) + 0.6 * noise(1, 7) + radius * noise(len(rows))
    return table


def find(tmp_path, table, **options):
    [row] = ckptool.scan(save(tmp_path / "model.safetensors", {EMBEDDING: table}), rows=True, **options)
    return [index for start, stop in row.rows.untrained for index in range(start, stop)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(
    ("rows", "radius"),
    [([5, 1700], 0), ([3, 400, 900, 1500], 0.03), (list(range(7, 2000, 90)), 0.1), (list(range(100, 200)), 0.3)],
)
def test_rows_that_moved_together_are_found(tmp_path, dtype, rows, radius):
    assert find(tmp_path, plant(make_trained(), rows, radius).astype(dtype)) == rows


def test_a_cluster_that_is_most_of_the_table_is_found(tmp_path):
    rows = [row for row in range(2000) if row % 10]
    assert find(tmp_path, plant(make_trained(), rows)) == rows


def test_trained_rows_that_lie_close_together_are_not_accused(tmp_path):
    table = make_trained()
    table[10:20] = table[10] + 0.25 * noise(10)  # Digits
    table[30:32] = table[30] + 0.1 * noise(2)  # Two spellings
    table[300:500] = table[300] + np.cumsum(0.15 * noise(200), axis=0)  # Timestamps
    table[2] *= 0.2  # A special token
    assert find(tmp_path, table) == []


def test_trained_rows_are_not_a_cluster_beside_a_few_huge_ones(tmp_path):
    table = make_trained()
    table[:100] *= 50
    assert find(tmp_path, table) == []


def test_rows_that_decayed_are_found_beside_zeros_and_nan(tmp_path):
    table = make_trained()
    table[[4, 800]] *= 1e-20
    table[50] = 0
    table[[0, 60], [0, 90]] = np.nan, np.inf
    assert find(tmp_path, table) == [4, 50, 800]


@pytest.mark.parametrize("added", [1, 5])
@pytest.mark.parametrize("std", [None, 0.02, 0.031, 1])
def test_tokens_that_were_just_added_are_found(tmp_path, added, std):
    table = 1.5 * make_trained()
    new = table.mean(axis=0) + 1e-5 * noise(added) if std is None else std * WIDTH**0.5 * noise(added)
    (tmp_path / "config.json").write_text(json.dumps({"initializer_range": 0.031}))
    assert find(tmp_path, np.vstack([table, new])) == list(range(2000, 2000 + added))


@pytest.mark.parametrize(
    ("table", "reason"),
    [(noise(500) * 0.02 * WIDTH**0.5, "initialised"), (noise(500, width=4), "too small"), (np.ones((50, 50)), "equal")],
)
def test_the_verdict_does_not_pass_a_table_that_cannot_be_judged(tmp_path, table, reason):
    report = ckptool.scan(save(tmp_path / "m", {EMBEDDING: table}), rows=True)
    assert report[0].rows.untrained == []
    assert reason in report.verdict
    assert "None of" not in report.verdict


def test_the_output_layer_is_found_by_its_size_and_may_be_transposed(tmp_path):
    tensors = {
        "wte.weight": make_trained(),
        "wpe.weight": plant(make_trained(128), [1, 2, 3]),
        "mid.proj_out.weight": plant(make_trained(96), [1, 2, 3]),
        "onnx::MatMul_7": plant(make_trained(), [8, 9, 10]).T.copy(),
    }
    report = ckptool.scan(save(tmp_path / "m", tensors), rows=True)
    found = {row.name: (row.rows.untrained, row.rows.token_axis) for row in report if row.rows.untrained is not None}
    assert found == {"wte.weight": ([], 0), "onnx::MatMul_7": ([(8, 11)], 1)}
    assert report.verdict.endswith(
        'Likely never trained: 3 of 2,000 tokens in "onnx::MatMul_7". '
        'None of the 2,000 tokens in "wte.weight" looks untrained.'
    )


def test_a_matrix_of_another_name_is_searched_if_it_alone_is_selected(tmp_path):
    path = save(tmp_path / "m", {"items": plant(make_trained(), [8, 9, 10])})
    assert "No token table was searched" in ckptool.scan(path, rows=True).verdict
    assert "No token table was searched" in ckptool.scan(path, "items[:500]", rows=True).verdict
    assert ckptool.scan(path, "items", rows=True).verdict.endswith('3 of 2,000 rows in "items".')


TEXTS = ["a\u2028", "<|x|>", "\x1b[2J", *(f"t{number}" for number in range(3, 197))]
NUMBERS = {text: number for number, text in enumerate(TEXTS)}
ADDED = {"added_tokens": [{"id": 197, "content": "<new>"}]}
PIECES = b"".join(b"\n%c\n%c%s" % (len(text) + 2, len(text), text) for text in map(str.encode, TEXTS))


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": {"model": {"vocab": NUMBERS}, **ADDED}},
        {"tokenizer.json": {"model": {"vocab": [[text, -1] for text in TEXTS]}, **ADDED}},
        {"vocab.json": NUMBERS, "added_tokens.json": {"<new>": 197}},
        {"vocab.txt": "\r\n".join([*TEXTS, "<new>", ""]).encode("utf-8-sig")},
        {"tokenizer.model": PIECES, "tokenizer_config.json": {"added_tokens_decoder": {"197": {"content": "<new>"}}}},
    ],
)
def test_tokens_are_named_by_the_tokenizer_beside_the_model(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    path = save(tmp_path / "model.safetensors", {EMBEDDING: plant(make_trained(200), [1, 2, 197, 198, 199])})
    [row] = json_lines(command("scan", path, "--rows", "--json").stdout)
    assert row["rows"]["untrained"] == [[1, 3], [197, 200]]
    assert row["rows"]["tokens"] == ["<|x|>", "\x1b[2J", "<new>", None, None]
    lines = on_terminal("scan", path, "--rows", columns=80).splitlines()
    assert '  1-2      "<|x|>" "\\x1b[2J"' in lines
    assert '  197-199  "<new>" (2 rows with no token)' in lines


@pytest.mark.parametrize("content", ["{", "[]", '{"model": {"vocab": {"a": 0, "b": 1}}}'])
def test_a_damaged_or_foreign_tokenizer_costs_only_the_names(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    report = ckptool.scan(save(tmp_path / "m", {EMBEDDING: plant(make_trained(), [0, 1, 2])}), rows=True)
    assert (report[0].rows.untrained, report[0].rows.tokens, report.exit_code) == ([(0, 3)], None, 0)


def test_threads_and_stopping_points_do_not_change_the_result(tmp_path):
    table = plant(make_trained(70_000), [5, 6, 7, 30_000, 69_000]).astype(np.float16)
    path = save(tmp_path / "m", {EMBEDDING: table})
    resumed, runs = in_steps(lambda run: ckptool.scan(path, rows=True, run=run), tmp_path / "s", block_bytes=2**22)
    assert runs > 10
    assert resumed[0].rows.untrained == [(5, 8), (30_000, 30_001), (69_000, 69_001)]
    assert resumed == ckptool.scan(path, rows=True, run=ckptool.Run(threads=3))


def test_memory_does_not_grow_with_the_table(tmp_path):
    peaks = []
    for rows in (70_000, 280_000):
        path = save(tmp_path / f"{rows}", {EMBEDDING: noise(rows, width=32).astype(np.float16)})
        tracemalloc.start()
        ckptool.scan(path, rows=True, run=ckptool.Run(threads=1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_trained_rows_of_the_initial_length_are_not_accused(tmp_path):
    lengths = np.geomspace(0.02, 2, 2000, dtype=np.float32)[:, None] ** 0.3
    assert find(tmp_path, noise(2000) * lengths * 0.5) == []


def test_a_gguf_names_its_own_tokens(tmp_path):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    header = b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + text(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 200)
    header += b"".join(text(b"t%d" % number) for number in range(200))
    header += text(b"token_embd.weight") + struct.pack("<IQQIQ", 2, WIDTH, 200, 0, 0)
    values = plant(make_trained(200), [3, 4, 150])
    (tmp_path / "m.gguf").write_bytes(header + bytes(-len(header) % 32) + values.tobytes())
    assert ckptool.scan(tmp_path / "m.gguf", rows=True)[0].rows.tokens == ["t3", "t4", "t150"]


def test_a_checkpoint_that_an_earlier_version_finished_is_searched(tmp_path):
    paths = [save(tmp_path / name, {EMBEDDING: plant(make_trained(200), [1, 2, 3])}) for name in "ab"]
    state = tmp_path / "state"
    values = {}
    while "rows/0" not in values:
        with pytest.raises(ckptool.StoppedError):
            ckptool.scan(paths, rows=True, dequantize=False, run=ckptool.Run(state, max_bytes=1))
        file = StateFile(str(state))
        values = dict(file.values)
        if "rows/0" in values:
            [row] = json.loads(values["rows/0"])
            del row["rows"]["untrained"]
            file.commit({"rows/0": json.dumps([row]).encode(), FIRST_VERSION_KEY: b"3"})
        file.close()
    report = ckptool.scan(paths, rows=True, dequantize=False, run=ckptool.Run(state))
    assert [row.rows.untrained for row in report] == [[(1, 4)], [(1, 4)]]


@pytest.mark.parametrize("rows", [1000, 20_000])
def test_rows_along_a_line_are_no_cluster(tmp_path, rows):
    assert find(tmp_path, np.arange(rows * 32, dtype=np.float32).reshape(rows, 32) + 1e6) == []


def test_a_tight_cluster_is_found_though_some_of_its_rows_have_moved_a_little(tmp_path):
    """SmolLM2 and Whisper have such clusters: their noise has decayed, and what is left lies along a line."""
    rows = list(range(1, 21))
    table = plant(make_trained(), rows, radius=0)
    table[rows] += np.geomspace(1e-4, 0.07, 20, dtype=np.float32)[:, None] * noise(1, 3)
    assert find(tmp_path, table) == rows


def test_the_shortest_rows_of_a_healthy_table_are_no_cluster(tmp_path):
    lengths = np.linspace(0.3, 2, 2000, dtype=np.float32)[:, None]
    assert find(tmp_path, noise(2000) * lengths + noise(1, 9)) == []


def test_short_rows_that_stand_apart_from_the_rest_are_a_cluster(tmp_path):
    table = noise(2000)
    table[500:600] *= 0.2
    assert find(tmp_path, table) == list(range(500, 600))


def test_rows_of_one_direction_are_found_at_any_length(tmp_path):
    table = make_trained()
    table[100:130] = table.mean(axis=0) + np.linspace(0.5, 1.5, 30)[:, None] * (noise(1, 7) + 0.02 * noise(30))
    assert find(tmp_path, table) == list(range(100, 130))


def test_equal_rows_are_found_in_a_narrow_table(tmp_path):
    table = noise(300, width=8)
    table[[7, 8, 200]] = table[7]
    assert find(tmp_path, table) == [7, 8, 200]
