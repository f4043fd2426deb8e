import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import ckptool
from ckptool.assembly import views
from ckptool.reader.views import TensorView, Transposed
from tests.support.cases import assert_same
from tests.support.tensorflow_files import save_v2

A = np.arange(4 * 6 * 10, dtype=np.float32).reshape(4, 6, 10)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "model.npz"
    np.savez(path, a=A, fortran=np.asfortranarray(-A), short=A[:, :5], matrix=A[0], integers=A.astype(np.int32))
    return ckptool.open(path)


def apply_any_view(data, operand, values):
    """Return a view of `operand`, and what NumPy makes of `values` in the same way."""
    kind = data.draw(st.sampled_from(["transpose", "slice", "concatenate", "stack", "unstack", "reshape"]))
    axis = data.draw(st.integers(-values.ndim, values.ndim - 1))
    start = data.draw(st.integers(0, values.shape[axis] - 1))
    stop = data.draw(st.integers(start + 1, values.shape[axis]))
    part, part_values = views.slice_axis(operand, axis, start, stop), values.take(range(start, stop), axis)
    if kind == "transpose" and values.ndim > 1:
        return views.transpose(operand), values.swapaxes(-1, -2)
    if kind == "concatenate":
        return views.concatenate([part, operand], axis), np.concatenate([part_values, values], axis)
    if kind == "stack":
        return views.stack([operand, operand]), np.stack([values, values])
    if kind == "unstack" and values.ndim > 1:
        return views.unstack(operand)[-1], values[-1]
    if kind == "reshape":
        reshaped = values.reshape(-1, values.shape[axis])
        return views.reshape(operand, reshaped.shape), reshaped
    return part, part_values


@given(st.data())
def test_any_slice_of_any_chain_of_views_is_that_of_numpy(checkpoint, data):
    expected = np.concatenate([A, -A], 1)

    def make_view(*operands):
        nonlocal expected
        view = views.concatenate(operands, 1)
        for _ in range(data.draw(st.integers(0, 4))):
            view, expected = apply_any_view(data, view, expected)
        return view

    tensor = TensorView(make_view, checkpoint["a"], checkpoint["fortran"])
    index = data.draw(basic_indices(expected.shape))
    assert_same(tensor[index], expected[index])


@pytest.mark.parametrize("other", ["short", "matrix", "integers"])
def test_tensors_that_do_not_fit_together_are_refused(checkpoint, other):
    with pytest.raises(ckptool.CorruptError, match=f'"{other}" does not fit'):
        TensorView(lambda *operands: views.concatenate(operands, 0), checkpoint["a"], checkpoint[other])


def test_a_view_is_still_one_when_it_is_unpickled(checkpoint):
    sliced = TensorView(partial(views.slice_axis, axis=0, start=1, stop=3), checkpoint["a"])
    assert_same(pickle.loads(pickle.dumps(sliced))[...], A[1:3])
    assert_same(pickle.loads(pickle.dumps(Transposed(checkpoint["a"])))[...], A.swapaxes(1, 2))


@pytest.mark.parametrize("make_view", [views.transpose, partial(views.slice_axis, axis=0, start=0, stop=1)])
def test_a_view_keeps_the_checksum_of_its_input(tmp_path, make_view):
    path = tmp_path / "damaged.npz"
    np.savez(path, a=A)
    path.write_bytes(path.read_bytes().replace(A[3, 5].tobytes(), (-A[3, 5]).tobytes()))
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        TensorView(make_view, ckptool.open(path)["a"]).read(verify=True)


def test_a_transposed_tensor_names_its_pieces_as_saved_states_do(tmp_path):
    values = np.arange(8 * 6, dtype=np.float32).reshape(8, 6)
    halves = [(slice(0, 4), slice(0, 6)), (slice(4, 8), slice(0, 6))]
    transposed = Transposed(ckptool.open(save_v2(tmp_path / "w", {"w": values}, {"w": halves}))["w"])
    block, progress = transposed.read_block(transposed.select(), (range(4, 6), range(8)), verify=True)
    assert_same(block, values.T[4:])
    assert [step.piece for step in progress] == [(0, 0), (4, 0)]
    assert all(step.final for step in progress)
