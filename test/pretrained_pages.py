"""The manual's pages that download a model. `make examples` names this file; `make test` does not collect it."""

import pytest

from test import test_docs


@pytest.mark.parametrize("page", test_docs.PRETRAINED, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    test_docs.test_page_runs(page, tmp_path, monkeypatch)
