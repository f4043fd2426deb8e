"""The tree, the details beside it, and the header."""

import asyncio
import os
import threading

import numpy as np

from tests.support.browsing import browsing, in_event_loop
from tests.support.cases import cut
from tests.support.files import save
from tests.support.servers import FileServer


def describe(values):
    finite = values[np.isfinite(values)].astype(np.float64)
    return f"min {finite.min():.4g} max {finite.max():.4g} mean {finite.mean():.4g} std {finite.std():.4g}"


@in_event_loop
async def test_first_screen_has_the_folded_tree_and_the_first_tensor(model, arrays):
    async with browsing(model) as user:
        await user.see("33.1k parameters")
        await user.see_details(f"embed float32 [300, 90] 108.0 kB weight {describe(arrays['embed'])}")
        total = sum(values.nbytes for values in arrays.values())
        assert user.tree == [
            ["embed", "108.0", "kB", f"{108000 / total:.1%}"],
            ["layers.{0..2}.", "24.6", "kB", f"{24600 / total:.1%}"],
            ["bias", "(3)", "600", "B", f"{600 / total:.1%}"],
            ["weight", "(3)", "24.0", "kB", f"{24000 / total:.1%}"],
        ]
        assert "▀" in user.details and "Histogram" in user.details
        await user.press("J", "J", "J", "J")
        await user.see_details("1 piece [0:300, 0:90]")
        await user.press("f")
        await user.wait_until(lambda: [words[0] for words in user.tree[1:5]] == ["layers.", "0.", "bias", "weight"])
        await user.press("i")
        await user.see("author +someone")
        await user.press("escape", "?")
        await user.see("Go to the first NaN")
        await user.press("?")
        await user.see("33.1k parameters")
        await user.press("q")
    assert user.app.return_code == 0


@in_event_loop
async def test_filter_narrows_the_tree_as_it_is_typed(model, arrays):
    async with browsing(model) as user:
        await user.press("/", *"BIAS")
        await user.see("matches 3 of 7 tensors")
        await user.press(*" s.2*")
        await user.see_details(f"layers.2.bias float32 [50] 200 B weight {describe(arrays['layers.2.bias'])} inf 1")
        await user.press("q")
        await user.see("matches 0 of 7")
        await user.wait_until(lambda: (user.tree, user.details) == ([], ""))
        await user.press("escape")
        await user.see_details("embed float32")


@in_event_loop
async def test_scan_marks_every_finding_and_a_key_goes_to_each(model):
    async with browsing(model) as user:
        await user.press("s")
        await user.see('7 tensors, 33.1k elements: NaN or infinity in 2, first in "layers.1.weight"')
        assert user.tree[1][:2] == ["layers.{0..2}.", "NaN"]
        for key, name in (("n", "0.bias"), ("n", "2.bias"), ("n", "1.weight"), ("N", "2.bias")):
            await user.press(key)
            await user.see_details(f"layers.{name} float32")
        marks = {words[0]: words[1] for words in user.tree if words[1] in ("NaN", "inf", "zero")}
        assert marks == {"layers.{0..2}.": "NaN", "0.bias": "zero", "1.weight": "NaN", "2.bias": "inf"}


@in_event_loop
async def test_mouse_expands_selects_and_opens(model):
    async with browsing(model) as user:
        await user.see("weight")
        await user.pilot.click("TreeView", offset=(5, 3))
        await user.see("2.weight")
        await user.pilot.double_click("TreeView", offset=(5, 5))
        await user.see(r"layers.1.weight .*\n\[0, 0\] = ")
        await user.pilot.click("GridView", offset=(20, 4))
        await user.see(r"\[3, 1\] = ")


@in_event_loop
async def test_without_colour_the_heat_map_has_shades(model, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with browsing(model) as user:
        await user.select("1.weight")
        await user.see_details("N marks NaN (1 value)")
        assert "░" in user.details and "▀" not in user.details
        assert all(segment.style.color.is_default for strip in user.strips for segment in strip)


@in_event_loop
async def test_damaged_tensor_shows_its_error_and_spares_the_others(model, arrays):
    cut(model, os.path.getsize(model) - 100)
    async with browsing(model) as user:
        await user.see_details(describe(arrays["embed"]))
        await user.see("parameters.*\n.*the checkpoint is damaged")
        await user.press("n")
        await user.see_details("layers.2.weight float32 [50, 40] 8.0 kB weight error: ")
        await user.press("enter", "G", "$")
        await user.see(r"error:[\s\S]*cut\sshort")
        await user.wait_until(lambda: user.cells.get((49, 39)) == "!")


@in_event_loop
async def test_tensors_of_a_missing_shard_stay_in_the_tree(tmp_path):
    save(tmp_path / "a.safetensors", {"kept": np.ones(2)})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"kept": "a.safetensors", "gone": "b.safetensors"}}')
    async with browsing(index, size=(200, 24)) as user:
        await user.press("enter")
        await user.see_details('tensor "gone"')
        assert [words[:2] for words in user.tree] == [["gone", "error"], ["kept", "16"]]


@in_event_loop
async def test_names_and_metadata_stay_text(tmp_path):
    name, shown = "[b]x[@click=app.quit]\x1b[2J", r"[b]x[@click=app.quit]\x1b[2J"
    path = save(tmp_path / "a.safetensors", {name: np.ones(2)}, {name: name + "long " * 100 + "end"})
    async with browsing(path, size=(120, 24)) as user:
        await user.see_details(f"{shown} float64")
        assert user.tree[0][0] == shown
        await user.press("enter", "y")
        await user.see("Copied")
        await user.wait_until(lambda: user.lines[0].startswith(shown))
        assert "\x1b" not in user.app.clipboard
        await user.press("escape", "i")
        await user.see("long end")
        assert user.text.count(shown) == 2


@in_event_loop
async def test_keys_answer_while_a_read_hangs_and_moving_on_cancels_it(tmp_path, gate, reads):
    path = save(tmp_path / "a.safetensors", {"a.0": np.ones(1), "a.1": np.ones(1), "big": np.ones(5_000_000)})
    async with browsing(path, threads=1) as user:
        await user.see("parameters")
        gate.opened.clear()
        reads.clear()
        await user.press("G")
        await user.wait_until(gate.has_waiting_read.is_set)
        await user.see_details("big float64 [5000000] 40.0 MB weight Reading")
        await user.press("g")
        await user.see_details("a.{0..1} 2 tensors")
        gate.opened.set()
        for thread in threading.enumerate():
            if thread.name == "ckptool-browse":
                await asyncio.to_thread(thread.join)
        assert 0 < sum(reads) < 10_000_000
        assert user.details.startswith("a.{0..1} 2 tensors")


@in_event_loop
async def test_url_is_browsed_like_a_file(model, arrays, tmp_path):
    with FileServer(tmp_path) as server:
        async with browsing(f"{server.url}/model.safetensors") as user:
            await user.see_details(describe(arrays["embed"]))
            await user.press("enter", "G", "$")
            await user.see(rf"\[299, 89\] = {arrays['embed'][-1, -1]!s}")
