"""What every test shares: the device, a seeded random number generator and quick, repeatable Hypothesis runs."""

import gc
import importlib.util
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from backjac.blocks import cost
from backjac.engine.graph import structure, trace

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500)  # --hypothesis-profile thorough
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that the tests run on, such as cuda")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores
    if not hasattr(torch.jit, "script") and importlib.util.find_spec("linear_operator"):
        # laplace-torch imports this package, which scripts two functions. They run as well unscripted.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.jit, "script", lambda function: function, raising=False)
            importlib.import_module("linear_operator")


@pytest.fixture(autouse=True, scope="session")
def _short_errors():
    """`pytest.raises` fails if backjac has raised an error of more than four lines of 120 characters."""
    fill = pytest.ExceptionInfo.fill_unfilled

    def checked(info, caught):
        fill(info, caught)
        if info.traceback[-1].frame.f_globals["__name__"].startswith("backjac."):
            lines = sum(math.ceil(len(line) / 120) for line in str(info.value).splitlines())
            assert lines <= 4, f"This error takes {lines} lines: {info.value}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.ExceptionInfo, "fill_unfilled", checked)
        yield


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that the tests have imported


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device  # with its index: cuda:0


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_choices():
    """Tests patch the cost model, so none may see the choices of another, or a recording of them."""
    cost.prefers_gram.cache_clear()
    trace.SIZES.clear()
    structure.FORMS.clear()


@pytest.fixture(autouse=True)
def _full_precision_on_cuda(device, monkeypatch):
    """The tolerances are those of each dtype, which TF32 and two of CUDA's kernels do not keep.

    In float64, Hardswish multiplies by 1/6 in float32, and weight norm takes its square root in float32.
    """
    if device.type != "cuda":
        yield
        return
    hardswish, weight_norm = torch.nn.functional.hardswish, torch._weight_norm

    def exact_hardswish(x, inplace=False):
        return x * torch.nn.functional.relu6(x + 3) / 6 if x.dtype == torch.float64 else hardswish(x, inplace)

    def exact_weight_norm(v, g, dim=0):
        return v * (g / torch.norm_except_dim(v, 2, dim)) if v.dtype == torch.float64 else weight_norm(v, g, dim)

    monkeypatch.setattr(torch.nn.functional, "hardswish", exact_hardswish)
    monkeypatch.setattr(torch, "_weight_norm", exact_weight_norm)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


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
