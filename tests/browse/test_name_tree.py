"""The tree of names, without a screen."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptool.browse.tree_view import build_tree
from ckptool.jobs.ls import LsRow
from ckptool.tensors.names import natural_order


def make_tree(names, fold):
    root = build_tree([LsRow(name, "float32", (1,), 4) for name in natural_order(names)], fold=fold)
    root.expand_to_fill(10_000, with_series=True)
    return root


@pytest.mark.parametrize("fold", [False, True])
@given(names=st.sets(st.text("ab01./_", max_size=7), max_size=12))
def test_every_tensor_is_in_the_tree_once_under_its_own_name(names, fold):
    nodes = list(make_tree(names, fold).iter_shown())
    assert sorted(node.full_name for node in nodes if node.tensor) == sorted(names)
    assert all(node.nbytes == sum(child.nbytes for child in node.children) for node in nodes if not node.tensor)


def test_folded_labels_give_the_layers_that_have_each_tensor():
    root = make_tree(["h.0.dense", "h.1.expert.0", "h.1.expert.1", "h.3.expert.0", "h.3.gate"], fold=True)
    labels = [node.label for node in root.iter_shown()]
    assert labels == ["h.{0..1,3}.", "dense", "expert.{0..1}", "1.expert.0", "1.expert.1", "3.expert.0", "gate"]
