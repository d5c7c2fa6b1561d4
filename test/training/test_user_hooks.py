"""``.grad``, and every kind of hook that a user or a library adds, are what they are without `extract`."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.blocks import Block, DenseBlock
from backjac.engine.backward import gradient_hooks
from backjac.engine.backward.known_gradient import KnownGradient
from backjac.engine.graph import trace
from backjac.errors import MemoryLimitError, UnsupportedError
from backjac.extensions import BatchGrad, BatchL2Grad, ClippedGradSum, DiagGGNExact, Variance
from test import reference
from test.checks import assert_batch_grad, mlp, shares_of, stored
from test.zoo import Net

close = functools.partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)
EXTENSIONS = [BatchGrad(), BatchL2Grad(), Variance(), ClippedGradSum(0.1), DiagGGNExact()]


@pytest.fixture(autouse=True)
def _every_weight_is_large(monkeypatch):
    """So that autograd is spared the gradients that are known, as it is in a real model."""
    monkeypatch.setattr(gradient_hooks, "WORTH_SPARING", {True: 0, False: 0})
    trace.SIZES.clear()
    yield
    trace.SIZES.clear()


@pytest.fixture
def small_weights(monkeypatch):
    """So that autograd's own kernels compute every gradient."""
    monkeypatch.setattr(gradient_hooks, "WORTH_SPARING", {True: 2**60, False: 2**60})


def assert_as_without_extract(model, loss, extension, seen):
    """Two accumulating passes leave the same gradients, and make the hooks note the same things in ``seen``."""
    found = []
    for block in backjac.disable, functools.partial(backjac.extract, extension):
        model.zero_grad()
        for _ in range(2):
            with block():
                loss().backward()
        found.append(([p.grad for p in model.parameters()], seen.copy()))
        seen.clear()
    close(*found)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("view", [torch.clone, lambda w: w.view(4, 4), lambda w: w.T, lambda w: w.T.contiguous().T])
def test_hooks_on_a_view_of_a_weight(view, extension, device):
    seen, kept = [], []

    def forward(m, x):
        kept[:] = [weight := view(m.weight)]
        weight.register_hook(lambda grad: seen.append(grad.clone()) or grad.tril())
        weight.retain_grad()
        return F.linear(x, weight).sum(1)

    model = backjac.extend(Net(forward, weight=nn.Parameter(torch.randn(4, 4))).to(device, torch.float64))
    x = torch.randn(4, 4, 4).to(device, torch.float64)
    assert_as_without_extract(model, lambda: model(x).square().sum(), extension, seen)
    close(kept[0].grad, kept[0].grad.tril())


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_hooks_on_parameters_and_nodes(extension, device):
    (model, x, y), seen = mlp(device, nn.PReLU()), []
    parameters = list(model.parameters())
    torch.autograd.graph.register_multi_grad_hook(parameters, lambda grads: seen.append([g.clone() for g in grads]))
    for index, parameter in enumerate(parameters):
        parameter.register_hook(lambda grad, index=index: seen.append(index) or 2 * grad)
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))

    def loss():
        output = model(x)
        output.grad_fn.register_hook(lambda results, _: seen.append([each.clone() for each in results]))
        return F.cross_entropy(output, y, reduction="sum")

    assert_as_without_extract(model, loss, extension, seen)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_a_node_gets_its_own_products(device):
    """As a hand-written K-FAC makes them, from the very gradient that the node was called with."""
    model, seen = backjac.extend(nn.Linear(4, 4).to(device, torch.float64)), []
    x = torch.randn(4, 4).to(device, torch.float64)
    model.register_backward_hook(lambda _, __, grads: seen.append([grads[0].t() @ grads[0], x @ grads[0]]))
    assert_as_without_extract(model, lambda: model(x).sin().sum(), Variance(), seen)


def test_a_hook_on_rows_that_belong_to_no_sample_reaches_grad(device):
    def forward(m, x):
        hidden = m.layer(x)
        hidden.register_hook(lambda grad: grad + 1)
        return hidden[[2, 2, 5]]

    model = backjac.extend(Net(forward, layer=nn.Linear(4, 4)).to(device, torch.float64))
    x, ids = torch.randn(7, 4).to(device, torch.float64), [1, 1, 0]
    assert_as_without_extract(model, lambda: backjac.per_sample(model(x), ids).sin().sum(), Variance(), [])


@pytest.mark.parametrize("where", ["cast", "node"])
def test_what_a_hook_changes_in_half_precision_stays_changed(where, device):
    """The digits that rounding takes from a float32 parameter's gradient are given back only to an unchanged one."""

    def forward(m, x):
        if where == "node":
            output = F.layer_norm(x, (4,), m.weight)
            output.grad_fn.register_hook(lambda grads, _: (grads[0], 0 * grads[1], grads[2]))
            return output
        weight = m.weight.bfloat16()
        weight.register_hook(torch.zeros_like)
        return x * weight

    if where == "node" and device.type != "cpu":
        pytest.skip("only the CPU's kernel takes a weight that is wider than its input")
    model = backjac.extend(Net(forward, weight=nn.Parameter(torch.randn(4))).to(device))
    x = torch.randn(3, 4).to(device, torch.bfloat16)
    assert_as_without_extract(model, lambda: model(x).sin().sum(), BatchGrad(), [])


@pytest.mark.parametrize(
    "hook",
    [lambda grad: grad.tril(), lambda grad: grad * (1 + 2**-7), lambda grad: grad.data.mul_(2)],
    ids=["mask", "last digit", "in place"],
)
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T])
@pytest.mark.usefixtures("small_weights")
def test_a_hook_on_a_cast_leaves_grad_to_autograd(view, hook, device):
    def forward(m, x):
        weight = view(m.weight.bfloat16())
        weight.register_hook(hook)
        return x @ weight

    model = backjac.extend(Net(forward, weight=nn.Parameter(torch.randn(4, 4))).to(device))
    x, grads = torch.randn(4, 4).to(device, torch.bfloat16), []
    for block in backjac.disable(), backjac.extract(BatchGrad()):
        model.zero_grad()
        with block:
            model(x).sin().sum().backward()
        grads.append(model.weight.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize("layer", [nn.Conv1d(2, 4, 3), nn.ConvTranspose1d(2, 4, 3), nn.Linear(8, 4)])
def test_grad_under_autocast_is_autograds_own(layer, device, monkeypatch):
    """Without oneDNN, a CPU's convolution rounds its sum after every sample."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, x, grads = backjac.extend(layer.to(device)), torch.randn(16, 2, 8, device=device), []
    for block in backjac.disable(), backjac.extract(BatchGrad()):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16), block:
            model(x).float().sin().sum().backward()
        grads.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_an_overflow_in_half_precision_reaches_grad(device):
    """A GradScaler skips the step, as it does without `extract`."""
    model, x = backjac.extend(nn.Linear(4, 4).to(device)), torch.full((4, 4), 200.0, device=device)
    with torch.autocast(device.type, torch.float16), backjac.extract(BatchGrad()):
        (200 * model(x).float()).sum().backward()
    assert model.weight.grad.isinf().all() and (model.weight.grad_batch == 200**2).all()


class Products(TorchDispatchMode):
    """Counts the gradients of weights that autograd itself computes."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution_backward.default or func is torch.ops.aten.mm.default:
            self.count += func is torch.ops.aten.mm.default or any(args[-1][1:])  # a bias brings the weight along
        return func(*args, **(kwargs or {}))


LAYERS = {
    "linear": lambda m, x: F.linear(x, m.weight[0]),
    "square": lambda m, x: F.linear(x, m.square, m.bias),
    "untransposed": lambda m, x: x @ m.square,
    "left": lambda m, x: (m.square @ x.flatten(0, 1).T).T.reshape(x.shape),
    "twice": lambda m, x: F.linear(F.linear(x, m.square).tanh(), m.square),
    "checkpointed": lambda m, x: checkpoint(lambda x: F.linear(x.sin(), m.square), x, use_reentrant=False),
    "convolution": lambda m, x: F.conv1d(x, m.weight, m.bias),
    "transposed convolution": lambda m, x: F.conv_transpose1d(x, m.weight),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_known_gradient_is_the_right_one(name, device):
    """All sizes are equal, so that no shape tells the gradient of the weight from that of the input."""
    shapes = {"weight": (4, 4, 4), "square": (4, 4), "bias": (4,), "scale": (4,)}
    parameters = {key: nn.Parameter(torch.randn(shape)) for key, shape in shapes.items()}
    model = backjac.extend(Net(lambda m, x: LAYERS[name](m, x * m.scale), **parameters).to(device, torch.float64))
    x = torch.randn(4, 4, 4).to(device, torch.float64)
    assert_as_without_extract(model, lambda: model(x).sin().sum(), Variance(), [])


@pytest.mark.parametrize("layer", [nn.Linear(5, 4), nn.Conv1d(3, 4, 2)])
def test_a_known_gradient_is_not_computed_again(layer, device, monkeypatch):
    model, x = backjac.extend(layer.to(device, torch.float64)), torch.randn(2, 3, 5).to(device, torch.float64)
    counts = []
    for is_spared in True, False:
        loss = model(x).sin().sum()
        with backjac.extract(Variance()), Products() as products:
            loss.backward()
        counts.append(products.count)
        if is_spared:
            monkeypatch.setattr(KnownGradient, "__torch_dispatch__", lambda _, f, __, a=(), k=None: f(*a, **k or {}))
    assert counts[0] == counts[1] - 1


def test_a_refusal_for_lack_of_room_leaves_accumulated_gradients(device):
    layers = nn.utils.parametrizations.weight_norm(nn.Linear(6, 500)), nn.Linear(500, 6), nn.PReLU()
    model, x, y = mlp(device, *layers)
    F.cross_entropy(model(x), y).backward()
    before = [p.grad.clone() for p in model.parameters()]
    backjac.set_memory_limit(20_000)
    try:
        with pytest.raises(MemoryLimitError), backjac.extract(BatchL2Grad()):
            F.cross_entropy(model(x), y).backward()
    finally:
        backjac.set_memory_limit(None)
    close([p.grad for p in model.parameters()], before)


@pytest.mark.parametrize("inside", [False, True])
def test_another_wrapper_of_autograd_stays_in_the_chain(inside, device, monkeypatch):
    (model, x, y), calls = mlp(device), []

    def wrap():
        wrapped = torch.autograd._engine_run_backward

        def wrapper(*args, accumulate_grad, **kwargs):
            calls.append(accumulate_grad)
            return wrapped(*args, accumulate_grad=accumulate_grad, **kwargs)

        torch.autograd._engine_run_backward = wrapper
        return wrapper

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    wrapper = None if inside else wrap()
    with backjac.extract(BatchL2Grad()):
        wrapper = wrapper or wrap()
        F.cross_entropy(model(x), y).backward()
    assert torch.autograd._engine_run_backward is wrapper and calls == [True] and model[0].weight.batch_l2.shape == (5,)
    assert_batch_grad(model, shares_of(model(x), y))
    assert torch.autograd._engine_run_backward is wrapper and calls.count(True) == 2


def test_a_weight_masked_in_a_loop_holds_few_gradients_at_a_time(device, monkeypatch):
    def forward(m, x):
        for _ in range(60):
            x = F.linear(x, m.weight * m.weight.new_ones(3, 3)).tanh()
        return x

    alive, most, init = weakref.WeakSet(), [0], Block.__init__

    def counting(block, *args, **kwargs):
        init(block, *args, **kwargs)
        if isinstance(block, DenseBlock):
            alive.add(block)
            most[0] = max(most[0], len(alive))

    monkeypatch.setattr(Block, "__init__", counting)
    model = backjac.extend(Net(forward, weight=nn.Parameter(torch.randn(3, 3))).to(device, torch.float64))
    output = model(torch.randn(2, 3).to(device, torch.float64))
    with backjac.extract(DiagGGNExact(), BatchL2Grad()):
        output.square().sum().backward()
    assert 0 < most[0] < 10


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def hooked(register):
    def apply(hidden):
        register(hidden)
        return hidden

    return apply


def with_graph(first, second):
    with backjac.extract(BatchGrad()):
        (first + second).backward(create_graph=True)


def head_by_head(first, second):
    with backjac.extract(BatchGrad(), accumulate=True):
        first.backward(retain_graph=True)
        second.backward()


def two_heads(in_first_head, device):
    def forward(m, x):
        hidden = m.trunk(x).tanh()
        return in_first_head(m.head(hidden)).sin(), hidden * hidden.cos()

    model = backjac.extend(Net(forward, trunk=nn.Linear(4, 4), head=nn.Linear(4, 4)).to(device, torch.float64))
    return model, torch.randn(5, 4).to(device, torch.float64)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("differentiate", [with_graph, head_by_head])
@pytest.mark.parametrize(
    "register",
    [
        lambda hidden: hidden.register_hook(torch.neg),
        lambda hidden: hidden.register_hook(torch.Tensor.neg_),
        lambda hidden: hidden.grad_fn.register_prehook(lambda grads: (2 * grads[0],)),
        lambda hidden: hidden.grad_fn.register_hook(lambda grads, _: (grads[0], -grads[1], grads[2])),
    ],
)
def test_a_change_that_a_sweep_would_miss_is_refused(register, differentiate, device):
    model, x = two_heads(hooked(register), device)
    with pytest.raises(UnsupportedError, match="A hook changes the gradient.*Function"):
        differentiate(*(output.sum() for output in model(x)))
    if differentiate is with_graph:
        assert model.trunk.weight.grad is None


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("differentiate", [with_graph, head_by_head])
@pytest.mark.parametrize("in_first_head", [Reversal.apply, hooked(lambda hidden: hidden.register_hook(torch.clone))])
def test_a_function_is_followed_and_a_hook_that_only_looks_is_no_obstacle(in_first_head, differentiate, device):
    model, x = two_heads(in_first_head, device)
    expected = reference.loop(sum(model(x)).sum(1), model)
    differentiate(*(output.sum() for output in model(x)))
    close(stored(model), expected)
