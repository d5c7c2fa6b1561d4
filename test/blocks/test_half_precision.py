"""The path that a GPU takes: 16-bit operands, float32 sums, and the choices of its cost model."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import backjac
from backjac.blocks import Moment, OuterBlock, add_blocks, cost
from backjac.blocks.algebra import SymmetricSum
from backjac.extensions import BatchL2Grad, ClippedGradSum
from test import reference
from test.blocks.cases import CASES, SAMPLES, Maker
from test.blocks.checks import assert_stands_for, expected_reductions, reductions

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_near(found, expected, tolerance):
    assert (found.dtype, found.shape) == (torch.float32, expected.shape)
    assert (found - expected).norm() <= tolerance * expected.norm()


def test_the_choices_of_a_gpu_are_exact_in_float64(build, make, tensor_cores, route):
    assert_stands_for(*build(make))


@halves
@pytest.mark.parametrize("tiling", ["whole", "rows"], indirect=True)
def test_reductions(build, device, dtype, tensor_cores, route, tiling):
    """bfloat16 values are rounded once, by at most 2⁻⁸. float16 ones only in a weighted sum."""
    block, values = build(Maker(device, lambda operand: operand.to(dtype)))
    expected = expected_reductions(values)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        for name, found in reductions(block).items():
            is_rounded = dtype == torch.bfloat16 or name == "weighted_total"
            assert_near(found, expected[name], 2**-7 if is_rounded else 1e-5)
        block.prepare(Moment.NORMS | Moment.KEPT | Moment.TOTAL)
        kept, weights = block.kept(), torch.arange(SAMPLES, device=device) - 1.5
        assert_near(block.total(), expected["total"], 2**-7)
        assert_near(kept.norms(), expected["norms"], 2**-7)
        assert_near(kept.weighted_total(weights / 3), expected["weighted_total"] / 3, 2**-7)


@halves
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_kronecker_factors(build, device, dtype, sharing, tensor_cores):
    def factors(convert):
        torch.manual_seed(0)
        block, _ = build(Maker(device, convert))
        found = block.kronecker(sharing, 15).factors()
        bases = [torch.eye(len(factor), device=device).flip(0) for factor in found]
        return *found, block.eigenbasis_squares(bases)

    with torch.enable_grad():
        for found, expected in zip(factors(lambda x: x.to(dtype)), factors(lambda x: x), strict=True):
            assert_near(found, expected, 2**-7 if dtype == torch.bfloat16 else 1e-5)


def test_float16_neither_overflows_nor_underflows(device, tensor_cores, route):
    gradients, inputs = 3000 * torch.randn(1, 4, 5, 6, device=device), 100 * torch.randn(1, 4, 5, 7, device=device)
    block = OuterBlock.of(gradients.half(), inputs.half())
    values = gradients.half().double().mT @ inputs.half().double()
    assert_near(block.norms(), values.square().sum((2, 3)), 1e-4)
    assert_near(block.weighted_total(torch.full((4,), 1e-12, device=device)), 1e-12 * values.sum(1), 2**-7)


@halves
def test_it_can_be_differentiated(device, dtype, tensor_cores, route):
    gradients = torch.randn(1, 4, 5, 6, device=device).to(dtype).requires_grad_()
    inputs = torch.randn(1, 4, 5, 7, device=device).to(dtype)
    found = torch.autograd.grad(OuterBlock.of(gradients, inputs).norms().sum(), gradients)[0]
    assert_near(found.float(), 2 * inputs.double() @ inputs.double().mT @ gradients.double(), 2**-6)


class Products(TorchDispatchMode):
    """The dtypes of the operands of all matrix products and convolutions."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_").endswith(("mm", "convolution_backward")):
            self.dtypes.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["linear", "linear long", "conv unfold", "conv grouped", "reused linear", "tied"])
def test_the_meta_device_multiplies_in_bfloat16(name, route):
    block, _ = CASES[name](Maker("cpu", lambda operand: operand.to("meta", torch.bfloat16)))
    with torch.no_grad(), Products() as products:
        block.prepare(Moment.NORMS | Moment.KEPT)
        block.kept().weighted_total(torch.ones(SAMPLES, device="meta"))
        block.total(), block.squares(), block.kronecker("expand", 100)
    assert products.dtypes == {torch.bfloat16}


def large_block(samples, positions, rows, columns):
    sides = (torch.empty(1, samples, positions, size, dtype=torch.bfloat16, device="meta") for size in (rows, columns))
    return OuterBlock.of(*sides)


@pytest.mark.parametrize(
    ("sizes", "forms"),
    [
        ((16, 1024, 2304, 768), True),
        ((16, 1024, 768, 768), True),
        ((16, 1024, 768, 3072), True),
        ((64, 128, 3072, 768), False),
        ((64, 197, 3072, 768), False),
        ((4, 4096, 4096, 4096), True),
    ],
)
def test_the_choice_is_what_was_faster_on_an_h100(sizes, forms):
    block = large_block(*sizes)
    assert block.yields_total(Moment.NORMS) == forms
    block.prepare(Moment.NORMS | Moment.TOTAL)
    assert block._formed == forms


def test_a_kept_block_holds_the_smaller_of_values_and_operands():
    for sizes, keeps_operands in ((16, 1024, 768, 768), False), ((64, 128, 3072, 768), True):
        block = large_block(*sizes)
        block.prepare(Moment.NORMS | Moment.KEPT)
        assert isinstance(block.kept(), OuterBlock) == keeps_operands


def test_tied_tables_of_language_models_are_not_formed_for_their_norms(monkeypatch):
    table = Maker("meta").call(nn.Embedding(128_256, 2048, device="meta"), 4)[0]
    lookups = table.weight_block(torch.empty(1, SAMPLES, 4, 2048, dtype=torch.bfloat16, device="meta"))
    monkeypatch.setattr(OuterBlock, "_flat", None)
    assert add_blocks([lookups, large_block(SAMPLES, 1024, 128_256, 2048)]).norms().shape == (1, SAMPLES)


def test_only_recent_nvidia_gpus_take_this_path(monkeypatch):
    has_tensor_cores, gpu = cost.has_tensor_cores.__wrapped__, torch.device("cuda:0")
    assert not has_tensor_cores(torch.device("cpu")) and not has_tensor_cores(torch.device("mps"))
    for capability, expected in ((7, 5), False), ((8, 0), True), ((9, 0), True):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, capability=capability: capability)
        assert has_tensor_cores(gpu) == (expected and torch.version.hip is None)


def test_a_large_factor_is_multiplied_in_one_triangle(device, tensor_cores, monkeypatch):
    monkeypatch.setattr(cost, "DEPTH", 2)
    monkeypatch.setattr(cost, "STRIP", 2)
    rows = torch.randn(2, 1, 9, 7, device=device).bfloat16()
    moment = SymmetricSum(1, 7, 18, rows.float(), 0.5)
    for part in rows:
        moment.add(part)
    assert len(moment._strips) == 4
    assert_near(moment.result(), 0.5 * (rows.double().mT @ rows.double()).sum(0), 1e-6)


class Mixer(nn.Module):
    """A table that is tied to the head, a norm, convolutions and a Linear layer."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.body = nn.Embedding(40, 16), nn.LayerNorm(16), nn.Linear(16, 16)
        self.convolutions = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.Conv1d(16, 16, 3, padding=1, groups=16))

    def forward(self, ids):
        x = self.convolutions(self.norm(self.table(ids)).mT).mT
        return nn.functional.linear(self.body(x.tanh()), self.table.weight)


@pytest.mark.parametrize(
    "create_graph", [False, pytest.param(True, marks=pytest.mark.filterwarnings("ignore:Using b"))]
)
def test_a_whole_pass_in_bfloat16(device, tensor_cores, route, create_graph):
    """Against autograd on the same graph, one sample at a time."""
    model, ids = backjac.extend(Mixer().to(device, torch.bfloat16)), torch.randint(40, (4, 9), device=device)
    losses, parameters = (
        nn.functional.cross_entropy(model(ids).float().mT, ids, reduction="none"),
        [*model.parameters()],
    )
    expected = reference.jacobian(losses.sum(1), parameters).double()
    with backjac.extract(BatchL2Grad(), ClippedGradSum(0.5), dtype=torch.float32):
        losses.sum().backward(create_graph=create_graph)
    torch.testing.assert_close(
        sum(p.batch_l2 for p in parameters).double(), expected.square().sum(1), rtol=5e-3, atol=0
    )
    clipped = torch.cat([p.clipped_grad_sum.flatten() for p in parameters])
    assert_near(clipped, 0.5 / expected.norm(dim=1) @ expected, 2**-7)
