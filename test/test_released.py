"""Programs that were written against version 0.1.0 still run.

``released/`` holds its examples, and the code of its manual. They are frozen: never edit them to make a test pass.
``make examples`` runs all of those examples, and this file the quickest.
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
@pytest.mark.parametrize("page", sorted(RELEASED.glob("manual/*.md")), ids=lambda page: page.stem)
def test_manual(page, tmp_path, monkeypatch):
    test_docs.test_page_runs(page, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "name", ["derivative_classes", "dp_sgd", "jacobian_regularization", "laplace", "ntk_regression"]
)
def test_example(name, tmp_path, monkeypatch, request):
    dtype = torch.get_default_dtype()
    request.addfinalizer(lambda: torch.set_default_dtype(dtype))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    runpy.run_path(str(RELEASED / "examples" / f"{name}.py"), run_name="__main__")
