import numpy as np

import ckptool

MODEL = {f"layers.{number}.w": np.ones((2, 2), np.float32) for number in range(500)}


def test_a_report_shows_its_verdict_and_its_first_rows():
    for report in (ckptool.ls(MODEL), ckptool.scan(MODEL, histogram=True), ckptool.diff(MODEL, MODEL)):
        first, second, *_, last = repr(report).splitlines()
        assert (first, last) == (f"<Report of 500 rows: {report.verdict}", "  ... and 495 more>")
        assert "name='layers.0.w'" in second
        assert len(str(report)) < 4000
        assert "UNSET" not in repr(report)


def test_a_description_abridges_its_long_lists():
    state = {f"optimizer.state.{number}.exp_avg": np.ones(2) for number in range(500)}
    info = ckptool.info(MODEL | state)
    info.metadata["tokens"] = ["token"] * 50_000
    assert "parameters=2000" in repr(info)
    assert max(len(repr(info)), len(repr(info.optimizer)), len(repr(ckptool.info([MODEL | state])))) < 2000
