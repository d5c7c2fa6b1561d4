"""A layer whose tensor calls are replayed gives what autograd gives, whatever has changed since the recording."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import backjac
from backjac import extensions as ext
from backjac.blocks.convolution import ConvolutionBlock
from backjac.derivatives import convolution_method
from backjac.engine._recording import MOST_CALLS, Recorder, Recording
from backjac.engine.backward import gradient_hooks, replay
from backjac.engine.graph.cache import GraphCache
from test import reference
from test.blocks.test_linear_maps import projection_matrix
from test.checks import assert_same, extracted, mlp, randn, stored
from test.gradients.test_zoo import ALL, FIRST_ORDER, REFUSED, assert_matches, loss_of
from test.reference import loop
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

NORMS, SQUARES, VARIANCE, _, CLIPPED = FIRST_ORDER[1:]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Records at the first visit. Has one entry for each time that a recording runs to its end."""
    calls, run = [], Recording.__call__

    def counted(*args):
        if (result := run(*args)) is not None:
            calls.append(None)
        return result

    monkeypatch.setattr(replay, "WORTH_RECORDING", 1)
    monkeypatch.setattr(Recording, "__call__", counted)
    return calls


def assert_right(model, *inputs, quantities=(NORMS, CLIPPED), tolerance=1e-10):
    shares = model(*inputs).flatten(1).sin().sum(1)
    grads = loop(shares, model)
    model.zero_grad()
    with backjac.extract(*(extension for extension, _ in quantities)):
        shares.sum().backward()
    for extension, expected in quantities:
        torch.testing.assert_close(stored(model, extension.attribute), expected(grads), rtol=tolerance, atol=tolerance)
    totals = {name: each.sum(0) for name, each in grads.items()}
    torch.testing.assert_close(stored(model, "grad"), totals, rtol=tolerance, atol=tolerance)


def double(model, device):
    return backjac.extend(model.to(device, torch.float64))


@pytest.mark.parametrize("name", [name for name in ALL if name != REFUSED])
def test_zoo_with_new_values(name, device):
    earlier, case, grads = ALL[name]().to(device), ALL[name]().to(device), reference.batch_grad(ALL[name]())
    with torch.no_grad():
        for parameter in earlier.model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for group in (NORMS, CLIPPED), (SQUARES, VARIANCE):
        for each in earlier, case:
            loss = loss_of(each, [extension for extension, _ in group])
            with backjac.extract(*(extension for extension, _ in group)):
                loss.backward()
        for extension, expected in group:
            assert_matches(name, stored(case.model, extension.attribute), expected(grads))


@pytest.mark.parametrize("quantity", [NORMS, SQUARES, VARIANCE, CLIPPED], ids=lambda each: each[0].attribute)
@pytest.mark.parametrize("spares", [False, True])
def test_every_ordinary_layer_is_replayed(quantity, spares, route, replays, device, monkeypatch):
    def forward(m, x):
        h = m.group(m.batch(m.conv(x))).flatten(2).mT
        return m.norm(m.linear(h)) * m.scale + m.shift

    if spares:
        monkeypatch.setattr(gradient_hooks, "WORTH_SPARING", {True: 0, False: 0})
    layers = {"conv": nn.Conv2d(2, 4, 3), "batch": nn.BatchNorm2d(4), "group": nn.GroupNorm(2, 4)}
    vectors = {"scale": nn.Parameter(torch.randn(5)), "shift": nn.Parameter(torch.randn(5))}
    model = double(Net(forward, **layers, **vectors, linear=nn.Linear(4, 5, bias=False), norm=nn.LayerNorm(5)), device)
    for _ in range(2):
        assert_right(model.eval(), torch.randn(3, 2, 11, 11).to(device, torch.float64), quantities=[quantity])
    assert len(replays) == 7


def repeated_layers(device):
    layers = [layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())]
    return double(nn.Sequential(*layers), device)


def test_alike_layers_meet_their_own_vectors_and_projections(replays, device):
    model = repeated_layers(device)
    for count, size, seed in (2, 3, 0), (2, 3, 1), (1, 2, 1), (2, 3, 0):
        x, named = randn(device, 3, 5, 4), reference.trainable(model)
        vectors = {p: randn(device, count, *p.shape) for p in list(model.parameters())[:-1]}
        shares = model(x).sin().sum((1, 2))
        grads = loop(shares, model)
        with backjac.extract(ext.GradDot(vectors), ext.ProjectedGrad(size, seed)):
            shares.sum().backward()
        for name, p in named.items():
            stack, rows = vectors.get(p, p.new_zeros(count, *p.shape)), grads[name].flatten(1)
            assert_same(p.grad_dot, rows @ stack.flatten(1).T)
            assert_same(p.projected_grad, rows @ projection_matrix(p.shape, size, seed, device))
    assert len(replays) == 3 * 2 + 6


@pytest.mark.parametrize("columns", [1, 2])
def test_diagonals_of_other_samples(columns, replays, device):
    model = repeated_layers(device)
    for samples in None, [0, 2], [1, 2], None:
        x = randn(device, 3, 4)
        output = Net(lambda m, x: m.inner(x)[:, :columns], inner=model)
        jacobians = reference.jacobian(output(x)[samples or slice(None)], list(model.parameters()))
        found = extracted(output, lambda: output(x).square().sum(), ext.DiagGGNExact(samples))  # noqa: B023
        assert_same(reference.flat(found.values()), 2 * jacobians.square().sum(0))
    assert len(replays) == 3 + 6  # picking samples takes indices, and is not recorded


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_kronecker_factors_as_padding_comes_and_goes(as_on_a_gpu, replays, device, request):
    if as_on_a_gpu:
        request.getfixturevalue("tensor_cores")
    model = repeated_layers(device)
    for lengths in [5, 5, 5], [5, 2, 3], [5, 5, 5], [1, 4, 5]:
        x, mask = randn(device, 3, 5, 4), (torch.arange(5) < torch.tensor(lengths)[:, None]).to(device)
        units = torch.eye(60).to(x).view(60, 3, 5, 4) * mask[..., None]
        expected = reference.kronecker_factors(model, model(x), 2**0.5 * units)
        assert_same(extracted(model, lambda: (model(x) * mask[..., None]).square().sum(), ext.KFLR()), expected)  # noqa: B023
    assert len(replays) == 3 + (6 if as_on_a_gpu else 4) + 2 * 6  # a CPU records the padded branch apart


def test_a_recording_is_made_only_where_it_is_repaid(replays, device, monkeypatch):
    monkeypatch.setattr(replay, "WORTH_RECORDING", 3)
    model, x, _ = mlp(device, nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6))
    assert_right(model, x)
    assert len(replays) == 2
    assert_right(model, x)
    assert len(replays) == 2 + 3


def test_alike_steps_with_other_settings(replays, device):
    def forward(m, x):
        options = {"padding": 1}, {"padding": 2, "dilation": 2}, {"padding": (1, 3), "dilation": (1, 3)}
        images = sum(F.conv2d(x, weight, **each).sin() for weight, each in zip(m.weights, options))
        return F.batch_norm(images, m.mean, m.mean.exp(), m.scale, eps=m.eps)

    weights = nn.ParameterList(torch.randn(2, 2, 3, 3) for _ in range(3))
    model = double(Net(forward, weights=weights, scale=nn.Parameter(torch.randn(2))), device)
    for model.eps in 1e-5, 0.5, 1e-5:
        model.mean = torch.randn(2).to(device, torch.float64)
        assert_right(model, torch.randn(3, 2, 5, 5).to(device, torch.float64))
    assert len(replays) == 3 + 3 + 1


def test_more_variants_than_are_kept(replays, device):
    model = double(nn.Sequential(nn.BatchNorm1d(3).eval()), device)
    for model[0].eps in [0.1 * (index + 1) for index in range(replay.MOST_VARIANTS + 2)] * 2:
        assert_right(model, torch.randn(4, 3).to(device, torch.float64))
    assert len(replays) == replay.MOST_VARIANTS


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3), nn.Linear(4, 4)], ids=repr)
def test_inputs_with_other_strides_and_offsets(layer, device):
    model = double(layer, device)
    for _ in range(2):
        x = torch.randn(2, 4, 4, 4, 4).to(device, torch.float64)
        for each in (
            x[0],
            x[1],
            x[1].mT,
            x[0].permute(0, 3, 1, 2),
            x[0, :1].expand_as(x[0]),
            x[1, ..., :1].expand_as(x[0]),
        ):
            assert_right(model, each)


def test_the_same_step_with_other_samples(device):
    model = Net(lambda m, x: m.layer(x.flatten(0, 1)).view(len(x), -1), layer=nn.Linear(3, 3))
    for shape in [(2, 6, 3), (3, 4, 3), (12, 1, 3)] * 2:
        assert_right(double(model, device), torch.randn(shape).to(device, torch.float64))


@pytest.mark.parametrize("route", ["gram"], indirect=True)
@pytest.mark.parametrize("waits", [False, True], ids=["at once", "after autograd has freed the inputs"])
def test_norms_that_cancel_only_in_a_later_pass(waits, route, replays, device, request):
    if waits:
        request.getfixturevalue("tensor_cores")
    model = backjac.extend(Net(lambda m, x: m.layer(x).diff(dim=1)[:, 0], layer=nn.Linear(64, 64)).to(device))
    for gap in 1, 1e-4, 1:
        x, gradient = torch.randn(3, 1, 64, device=device), torch.randn(3, 64, device=device)
        x = torch.cat([x, x + gap * torch.randn_like(x)], 1)
        with backjac.extract(ext.BatchL2Grad()):
            (model(x) * gradient).sum().backward()
        expected = gradient.double().square().sum(1) * x.double().diff(dim=1).square().sum((1, 2))
        torch.testing.assert_close(model.layer.weight.batch_l2.double(), expected, rtol=2e-3, atol=0)
    assert len(replays) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_arithmetic_of_a_gpu(dtype, tensor_cores, route, replays, device):
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.Linear(8, 8), nn.LayerNorm(8))
    exact, model = double(model.to(dtype), device), backjac.extend(copy.deepcopy(model).to(dtype))
    for _ in range(2):
        x, gradient = torch.randn(3, 4, 10).to(device, dtype), torch.randn(3, 6, 8).to(device, dtype)
        grads = loop((exact(x.double()) * gradient).sum((1, 2)), exact)
        with backjac.extract(NORMS[0], CLIPPED[0], dtype=torch.float32):
            (model(x) * gradient).sum().backward()
        for extension, expected in NORMS, CLIPPED:
            for name, value in expected(grads).items():
                assert (stored(model, extension.attribute)[name] - value).norm() <= 0.03 * value.norm()
    assert len(replays) == 3


def test_a_forced_convolution_method_is_followed(device, monkeypatch):
    calls, grouped = [], ConvolutionBlock._weight_gradient
    monkeypatch.setattr(ConvolutionBlock, "_weight_gradient", lambda *args: calls.append(None) or grouped(*args))
    model = double(nn.Conv2d(2, 3, 3), device)
    for method, count in ("unfold", 0), ("grouped", 1):
        with convolution_method(method):
            assert_right(model, torch.randn(3, 2, 6, 6).to(device, torch.float64), quantities=[SQUARES])
        assert len(calls) == count


def test_a_subclass_with_its_own_reduce_runs_every_time(replays, device):
    class Counting(ext.BatchL2Grad):
        def reduce(self, parameter, block, previous):
            seen.append(parameter)
            return super().reduce(parameter, block, previous)

    (model, x, _), seen = mlp(device), []
    for _ in range(2):
        assert_right(model, x, quantities=[(Counting(), NORMS[1])])
    assert len(seen) == 8 and not replays


def test_two_threads(device):
    def work(model, x, _):
        for samples in [5, 3, 4, 5] * 3:
            assert_right(model, x[:samples])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(work, *mlp(device)) for _ in range(2)]:
            future.result()


def test_a_recording_keeps_nothing_alive(replays, device):
    def run():
        model, x, _ = mlp(device, nn.LayerNorm(6))
        assert_right(model, x)
        results = [*stored(model, "batch_l2").values(), *stored(model, "clipped_grad_sum").values()]
        return [weakref.ref(each.untyped_storage()) for each in (x, *model.parameters(), *results)]

    references = run() + run()
    gc.collect()
    assert len(replays) == 3 and [reference() for reference in references] == [None] * len(references)


def test_indices_are_not_kept_alive(device):
    model = double(Net(lambda m, rows: m.table[rows], table=nn.Parameter(torch.randn(5, 3))), device)
    rows = torch.randint(5, (4, 2), device=device)
    assert_right(model, rows)
    storage, rows = weakref.ref(rows.untyped_storage()), None
    gc.collect()
    assert storage() is None


def test_recordings_are_bounded(device, monkeypatch):
    monkeypatch.setattr(replay, "ALIKE", GraphCache(capacity=3))
    model, x, _ = mlp(device)
    for samples in 2, 3, 4, 2:
        assert_right(model, x[:samples])
    assert replay.ALIKE.steps == 3


def test_a_gradient_that_was_made_in_inference_mode(device):
    model, x = double(nn.Linear(3, 4), device), torch.randn(5, 3).to(device, torch.float64)
    for _ in range(2):
        with torch.inference_mode():
            gradient = torch.randn(5, 4).to(device, torch.float64)
        with backjac.extract(ext.BatchL2Grad()):
            model(x).backward(gradient)
        torch.testing.assert_close(model.weight.batch_l2, gradient.square().sum(1) * x.square().sum(1))


def record(code, *inputs):
    with torch.no_grad(), Recorder(dict(enumerate(inputs))) as recorder:
        result = code(*inputs)
    torch.testing.assert_close(result, code(*inputs))
    return recorder.finish(result)


def filled(x, y):
    result = x.new_zeros(2, *x.shape)
    result[0] = x
    torch.mul(x, y, out=result[1])
    result.view(-1)[::2].add_(1)
    return result


@pytest.mark.parametrize(
    "code",
    [
        filled,
        lambda x, y: {"sums": [x.mT[1:].sum(), torch.cat(y.split(2)[::-1])], "size": x.shape},
        lambda x, y: (x * y).mT.reshape(2, -1)[None].expand(3, -1, -1).sum(0),
        lambda x, y: x[0, None].expand(2, -1).contiguous().add_(y[:2]),
        lambda x, y: x.view(torch.float16).float().nan_to_num().sum() + y,
    ],
)
def test_recorded_code_runs_on_other_tensors(code):
    recording, (_, *inputs) = record(code, *torch.randn(2, 4, 4)), torch.randn(3, 4, 4)
    torch.testing.assert_close(recording(inputs), code(*inputs))


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    "code",
    [
        lambda x, y: x * y.sum().item(),
        lambda x, y: x * y.tolist()[0],
        lambda x, y: x[: (y > 0).sum()],
        lambda x, y: x[y.sum() > 0],
        lambda x, y: x[y > 0].sum(),
        lambda x, y: x * len(y.nonzero()),
        lambda x, y: x * (y.data_ptr() > 0),
        lambda x, y: x * OUTSIDE,
        lambda x, y: (x, OUTSIDE),
        lambda x, y: sum(x * index for index in range(MOST_CALLS)),
    ],
)
def test_code_that_cannot_be_repeated_gives_no_recording(code):
    assert record(code, *torch.randn(2, 3)) is None


def test_a_recording_declines_inputs_that_take_another_branch():
    def code(x, y):
        return x / (y > 0).sum() if y.any() else y

    x, y = torch.randn(2, 3), torch.tensor([[1.0, 0, 0], [1, 2, 0], [0, 0, 0]])
    recording = record(code, x[0], y[0])
    torch.testing.assert_close(recording([x[1], y[1]]), x[1] / 2)
    assert recording([x[1], y[2]]) is None


def test_a_recording_declines_before_it_computes():
    recording = record(lambda x, y: ((x @ y.mT).add_(y.mT), bool((y.mT.abs() > 0).all())), *torch.ones(2, 4, 4))
    with FlopCounterMode(display=False) as counter:
        assert recording([torch.ones(4, 4), torch.zeros(4, 4)]) is None
    assert counter.get_total_flops() == 0


def test_a_branch_sees_what_was_changed_in_place_before_it():
    def code(x, y):
        (total := x * 2).mT.add_(y)
        return x if total.any() else y

    x, y = torch.randn(2, 4, 4)
    assert record(code, x, y)([x, -2 * x.mT.contiguous()]) is None


def test_inputs_that_are_one_tensor_give_no_recording():
    assert record(torch.sub, OUTSIDE, OUTSIDE) is None
