"""Programs that were written against earlier releases still run.

``released/2`` holds the examples of 7121c80 and the code of its manual, and ``released/1`` what differs in c6176d3.
They are frozen: never edit them to make a test pass. ``make examples`` runs all of those examples, and this file the
quickest.
"""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from test import test_docs
from test.test_docs import _registries  # noqa: F401 (a fixture)

RELEASED = Path(__file__).with_name("released")


@pytest.mark.usefixtures("_registries")
@pytest.mark.parametrize(
    "page", sorted(RELEASED.glob("*/manual/*.md")), ids=lambda page: f"{page.parts[-3]}-{page.stem}"
)
def test_manual(page, tmp_path, monkeypatch):
    test_docs.test_page_runs(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["derivative_classes", "jacobian_regularization", "laplace", "ntk_regression"])
def test_example(name, tmp_path, monkeypatch, request):
    dtype = torch.get_default_dtype()
    request.addfinalizer(lambda: torch.set_default_dtype(dtype))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    runpy.run_path(str(RELEASED / "2" / "examples" / f"{name}.py"), run_name="__main__")
