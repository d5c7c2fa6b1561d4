"""The Python blocks of each page run, top to bottom. Those that download a model run in pretrained_pages.py."""

import re
from pathlib import Path

import pytest

from backjac import errors, extensions
from backjac.derivatives.registry import RULES
from backjac.losses.registry import HESSIANS

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]
PRETRAINED = [page for page in PAGES if "from_pretrained" in page.read_text("utf-8")]


@pytest.fixture
def _registries():
    before = [(registry, dict(registry)) for registry in (RULES, HESSIANS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.mark.usefixtures("_registries")
@pytest.mark.parametrize("page", [page for page in PAGES if page not in PRETRAINED], ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)


def test_every_extension_and_error_is_in_its_table():
    quantities, curvature, refusals = (
        (ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in ("quantities", "curvature", "refusals")
    )
    for name in extensions.__all__:
        if attribute := getattr(getattr(extensions, name), "attribute", None):
            assert re.search(rf"`{name}(\(C\))?`, `{attribute}`", quantities + curvature), name
    assert [name for name in vars(errors) if name.endswith("Error") and f"`{name}`" not in refusals] == []
