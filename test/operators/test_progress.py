"""Long work shows how far it has come on a terminal, and nothing else writes anything unasked."""

import io
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import backjac
from backjac import _progress
from backjac.operators import GGN


@pytest.mark.parametrize(
    ("enabled", "is_terminal", "seconds", "is_shown"),
    [
        (None, True, 1, True),
        (None, True, 0, False),
        (None, False, 1, False),
        (False, True, 1, False),
        (True, False, 0, True),
    ],
)
def test_when_work_is_shown(enabled, is_terminal, seconds, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=itertools.count(0, seconds).__next__))
    model, x = nn.Linear(2, 4), torch.randn(3, 2)
    options = {} if enabled is None else {"progress": enabled}
    GGN(model, nn.MSELoss(), [(x, torch.randn(3, 4))] * 3, **options).trace()
    backjac.param_jacobian(model, x, chunk_size=1, **options)
    shown = capsys.readouterr().err
    assert ("Reading the data: " in shown, "param_jacobian: " in shown, bool(shown)) == (is_shown,) * 3


def test_a_notebook_counts_as_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    monkeypatch.setattr(_progress, "PATIENCE", 0)
    assert list(_progress.progress("ab", None, "Spelling")) == ["a", "b"]
    assert "Spelling: 0 of 2" in sys.stderr.getvalue()


def test_the_line_is_erased_when_the_work_is_left(capsys):
    for _ in _progress.progress(iter("abc"), True, "Spelling"):
        break
    first, last = filter(None, capsys.readouterr().err.split("\r"))
    assert first.startswith("Spelling: 0 of 3") and last.isspace()
