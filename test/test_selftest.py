"""``python -m backjac.selftest`` passes here, and fails where a result is wrong."""

import pytest

from backjac.selftest import quantities
from backjac.selftest.__main__ import main


def test_every_dtype_passes(device, capsys):
    assert main(["--device", str(device), "--no-cost"]) == 0, capsys.readouterr().out
    assert "transformer, bfloat16" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "word"), [(lambda value: 1.001 * value, "WRONG"), (lambda value: 1 / 0, "RAISED")])
def test_a_fault_is_reported(fault, word, monkeypatch, capsys):
    right = quantities.QUANTITIES["Variance"]
    monkeypatch.setitem(quantities.QUANTITIES, "Variance", lambda problem: fault(right(problem)))
    assert main(["--device", "cpu", "--dtype", "float32"]) == 1
    report = capsys.readouterr().out
    assert report.count(f" {word} ") == 3 and "Variance of LSTM, float32" in report
