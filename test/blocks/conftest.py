import pytest

from backjac.blocks import cost
from test.blocks.cases import CASES, Maker


@pytest.fixture
def make(device):
    return Maker(device)


@pytest.fixture(params=CASES)
def build(request):
    return CASES[request.param]


@pytest.fixture(params=["whole", "rows", "single values"])
def tiling(request, monkeypatch):
    """Chunks so small that the tiny blocks of these tests need several."""
    if request.param != "whole":
        count = {"rows": 3, "single values": 1}[request.param]
        monkeypatch.setattr(cost, "items_per_chunk", lambda *_: count)
        monkeypatch.setattr(cost, "DEPTH", 1)
        monkeypatch.setattr(cost, "triangle_slices", lambda size, *_: cost.slices(size, 5))
