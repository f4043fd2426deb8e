"""Which constants of a TorchScript archive count as its weights."""

import zipfile

import numpy as np
import pytest

import ckptool
from tests.support import pickles
from tests.support.cases import assert_same

SMALL = np.ones(1, np.float32)
LARGE = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("state", "constant", "expected"),
    [(SMALL, LARGE, {"kept": SMALL, "CONSTANTS.c0": LARGE}), (LARGE, SMALL, {"kept": LARGE})],
    ids=["frozen with a buffer", "traced"],
)
def test_constants_are_listed_if_they_outweigh_the_state(tmp_path, state, constant, expected):
    path = pickles.save(tmp_path / "m.pt", {"kept": pickles.tensor(state)})
    constants = pickles.save(tmp_path / "constants", (pickles.tensor(constant),))
    with zipfile.ZipFile(path, "a") as archive, zipfile.ZipFile(constants) as source:
        for name in source.namelist():
            archive.writestr(name.replace("data", "constants"), source.read(name))
    checkpoint = ckptool.open(path)
    assert set(checkpoint) == set(expected)
    for name, values in expected.items():
        assert_same(checkpoint[name][...], values)
