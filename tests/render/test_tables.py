"""How tables and sentences are fitted to a terminal."""

import os
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptool.render.columns import Column, Row
from ckptool.render.tables import iter_table_lines
from ckptool.render.wrapping import measure_text, split_name, wrap_name, wrap_text

COLUMNS = [Column("name"), Column("dtype", drop_priority=2), Column("shape"), Column("figures", drop_priority=1)]
SHAPE = "[384, 8]"
PARTS = ["base_model.", "model.", "layers.", "0.", "11.", "encoder_attn_layer_norm.", "state_dict/", "编码器."]
NAMES = st.builds(
    lambda parts, last: "".join(parts) + last,
    st.lists(st.sampled_from(PARTS), max_size=12),
    st.sampled_from(["weight", "lora_magnitude_vector", "model"]),
)


def lay_out(rows, width):
    with patch.dict(os.environ, COLUMNS=str(width), NO_COLOR="1"):
        return list(iter_table_lines(COLUMNS, rows))


def make_rows(names):
    return [Row([name, "float32", SHAPE, "#" * 24]) for name in names]


def read_names(lines):
    """Put the names together as a reader would: the nearest heading, and then the row's own text."""
    names, heading, text, is_indented = [], "", "", False
    for line in lines[1:]:
        visible = line.partition(SHAPE)[0].replace("float32", "").strip()
        if visible and not line.startswith("    "):
            is_indented = line.startswith("  ")
            heading, text = text or heading, ""
        text += visible
        if SHAPE in line:
            names.append(heading + text if is_indented else text)
            text = ""
    return names


@given(st.lists(NAMES, max_size=30), st.booleans(), st.integers(40, 130))
def test_every_name_can_be_read_back_and_no_line_overflows(names, is_sorted, width):
    names = sorted(names) if is_sorted else names
    lines = lay_out(make_rows(names), width)
    assert read_names(lines) == names
    assert max(map(measure_text, lines)) <= width


def test_names_that_fit_stay_whole_and_others_share_a_heading():
    names = [f"base_model.model.model.decoder.layers.{layer}.encoder_attn.q_proj.lora_A.weight" for layer in range(40)]
    assert [line.split()[0] for line in lay_out(make_rows(names), 130)[1:]] == names
    lines = lay_out(make_rows(names), 80)
    assert lines[1] == "base_model.model.model.decoder.layers."
    assert len(lines) == len(names) + 2
    assert lines[0].split() == ["name", "shape", "figures"]


def test_a_column_stays_if_dropping_it_would_gain_nothing():
    lines = lay_out(make_rows([f"{'word_' * 14}{number}" for number in range(9)]), 80)
    assert lines[0].split() == [column.title for column in COLUMNS]


def test_a_remark_and_details_wrap_under_their_row():
    name = "encoder." * 12 + "weight"
    lines = lay_out([Row(["a", "int8", SHAPE], remark=f"shares storage with {name}", details=["one", "two"])], 60)
    assert max(map(len, lines)) <= 60
    assert "".join(lines[2:]).replace(" ", "") == f"sharesstoragewith{name}onetwo"


def test_names_of_very_many_parts_are_laid_out():
    names = ["a." * depth + "b" for depth in range(1, 100)]
    assert sum(SHAPE in line for line in lay_out(make_rows(names), 80)) == len(names)


@pytest.mark.parametrize("parts", [["h.", "{0..11}.", "w"], ["a/", ".ATTRIBUTES/", "b"], ["s3://", "b/", "w[..., 0]"]])
def test_a_name_is_split_only_after_a_separator(parts):
    assert split_name("".join(parts)) == parts


def test_lines_break_between_words_and_keep_a_flag_with_its_value():
    assert wrap_name("first_second_third_fourth", 20) == ["first_second_third_", "    fourth"]
    assert wrap_text("to line them up, add --rename 'a b=c' at [1, 2]", 32) == [
        "to line them up, add",
        "  --rename 'a b=c' at [1, 2]",
    ]


def test_the_ending_of_tensorflows_names_is_given_once():
    names = [f"model/layer_with_weights-{layer}/kernel/.ATTRIBUTES/VARIABLE_VALUE" for layer in range(5)]
    *table, key = lay_out(make_rows([*names, "_CHECKPOINTABLE_OBJECT_GRAPH"]), 80)
    assert key == "… stands for .ATTRIBUTES/VARIABLE_VALUE"
    assert [name.replace("…", key.split()[-1]) for name in read_names(table)[:5]] == names
    assert "…" not in "".join(lay_out(make_rows(names), 130))
