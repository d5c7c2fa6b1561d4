import pytest
import torch

from backjac.blocks import cost
from test.blocks.cases import CASES, Maker


@pytest.fixture(autouse=True)
def _fresh_choices():
    """Tests patch the cost model, so none may see the choices of another."""
    choices = cost.prefers_gram
    choices.cache_clear()
    yield
    choices.cache_clear()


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


@pytest.fixture
def tensor_cores(monkeypatch, device):
    """A GPU's choices and arithmetic on any device. A CPU lacks only the product with a wider result."""
    if device.type != "cpu":
        return
    plain = torch.bmm

    def bmm(left, right, out_dtype=None, **options):
        if out_dtype is None:
            return plain(left, right, **options)
        assert left.dtype == right.dtype and left.dtype in cost.HALF and out_dtype == torch.float32 and not options
        return plain(left.float(), right.float())

    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(cost, "on_cpu", lambda _: False)
    monkeypatch.setattr(cost, "has_tensor_cores", lambda _: True)


@pytest.fixture(params=["gram", "values"])
def route(request, monkeypatch):
    """How squared norms are found."""
    monkeypatch.setattr(cost, "prefers_gram", lambda *_: request.param == "gram")
    return request.param
