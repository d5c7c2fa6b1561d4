"""Nodes: reading them, what they saved, and calling them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from backjac import _torch
from backjac._torch import checkpoints, functions
from backjac._torch.node_view import NodeView
from backjac.errors import ModifiedValueError, UnsupportedError

close = torch.testing.assert_close


@pytest.fixture
def x(device):
    return torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.save_for_backward(x)
        ctx.factor = torch.tensor(factor)
        return factor * x**3

    @staticmethod
    def backward(ctx, grad):
        return None, 3 * ctx.factor * ctx.saved_tensors[0] ** 2 * grad


def test_edges_and_kinds(x):
    parts, cube = x.unbind(), Cube.apply(2.0, x)
    assert _torch.edge_of(parts[2]) == (parts[0].grad_fn, 2)
    leaf, _ = _torch.edge_of(x)
    assert type(leaf) is _torch.AccumulateGrad and leaf.variable is x
    nodes = [parts[0].grad_fn, cube.grad_fn]
    assert [_torch.kind_of(node) for node in nodes] == ["Unbind", "Cube.apply"]
    assert [_torch.is_custom(node) for node in nodes] == [False, True]
    assert _torch.has_custom(nodes) and not _torch.has_custom(nodes[:1])
    assert _torch.creation_order(nodes[0]) < _torch.creation_order(nodes[1])
    assert _torch.aligned_edges(cube.grad_fn) == [(leaf, 0)]


def test_layouts_outlive_the_values(x):
    parts, total = x.split([1, 2]), x.float().sum()
    total.backward()
    nodes = [parts[0].grad_fn, total.grad_fn]
    expected = [_torch.Layout(each.shape, each.dtype, each.device) for each in (*parts, total)]
    assert [*_torch.layouts(nodes[0]), *_torch.layouts(nodes[1])] == expected
    assert _torch.parse_layouts(_torch.flat_layouts(nodes, {})[0]) == expected
    assert _torch.parse_layouts(_torch.flat_layouts(nodes, {0: 1})[0]) == expected[1:]


def test_options(x):
    node = x.sum((-1, 0), keepdim=True).grad_fn
    assert (_torch.option(node, "dim"), _torch.option(node, "keepdim")) == ((-1, 0), True)
    assert _torch.option(F.mse_loss(x, x.detach()).grad_fn, "reduction") == _torch.MEAN
    assert _torch.options_reader(node, ["absent", "keepdim"])(x.sum(0).grad_fn) is False
    assert _torch.options_reader(node, ["absent"]) is None


def test_hooks_of_a_node_are_seen(x):
    node = x.sin().grad_fn
    with node.register_hook(lambda *_: None):
        assert _torch.has_hooks(node)
    assert not _torch.has_hooks(node)


def test_hooks_are_counted_and_one_can_run_first(x):
    total, order, before = x.sum(), [], _torch.hooks_registered()
    total.register_hook(lambda _: None)
    assert _torch.hooks_registered() == before + 1
    total.grad_fn.register_hook(lambda *_: order.append("earlier"))
    _torch.register_first_hook(total.grad_fn, lambda *_: order.append("first"))
    total.backward()
    assert order == ["first", "earlier"]


def test_saved_tensors(x):
    product, cube = x * x.detach().exp(), Cube.apply(2.0, x)
    assert _torch.saves_tensors(product.grad_fn) and not _torch.saves_tensors(x.neg().grad_fn)
    assert _torch.can_save(product.grad_fn, "self") and not _torch.can_save(product.grad_fn, "result")
    close(_torch.stored_tensors(product.grad_fn), [x.exp()])
    assert _torch.saved(product.grad_fn, "self") is None
    close(_torch.saved(cube.grad_fn, "tensors"), (x,))
    close(functions.attributes_of(cube.grad_fn), {"factor": [torch.tensor(2.0)]})
    assert functions.function_of(cube.grad_fn) is Cube


@pytest.mark.parametrize("read", [_torch.stored_tensors, lambda node: _torch.saved(node, "result")])
def test_autograd_words_its_errors_as_expected(read, x):
    changed, freed = x.exp(), x.exp()
    changed.detach().zero_()
    freed.sum().backward()
    with pytest.raises(ModifiedValueError, match="changed in place"):
        read(changed.grad_fn)
    with pytest.raises(ModifiedValueError, match="freed"):
        read(freed.grad_fn)


def test_a_missing_derivative_is_worded_as_expected(x):
    with pytest.raises(UnsupportedError, match="derivative that PyTorch lacks"):
        _torch.call(torch.igamma(x.abs(), x.detach().abs()).grad_fn, [x])


def test_a_view_of_a_node_outlives_its_tensors(x):
    result, values = x.softmax(0), {}
    _torch.saved(NodeView(result.grad_fn, values), "result")
    result.sum().backward()
    close(_torch.saved(NodeView(result.grad_fn, values), "result"), result)


def test_a_called_node_does_not_sum_over_broadcast_axes(x):
    grad = torch.randn_like(x)
    close(_torch.call((x * x[0]).grad_fn, [grad]), [grad * x[0], grad * x])
    cube = Cube.apply(2.0, x)
    close(_torch.call(cube.grad_fn, [grad]), [6 * x**2 * grad])


@pytest.mark.parametrize("vmap", [False, True])
def test_a_node_gives_every_gradient_inside_a_pass_that_needs_only_one(vmap, x):
    other, stack, found = x.detach().exp().requires_grad_(), torch.randn(4, *x.shape).to(x), []
    product = x * other
    product.register_hook(lambda _: found.extend(_torch.call_stacked(product.grad_fn, [stack], [1], vmap)))
    torch.autograd.grad(product.sum(), x)
    close(found, [stack * x])


def test_a_checkpoint_lends_its_tensors_and_still_runs(x):
    runs = []
    result = checkpoint(lambda x: runs.append(1) or x.exp().sin(), x, use_reentrant=False)
    assert _torch.has_saved_tensor_hooks(result.grad_fn) and not _torch.stored_tensors(result.grad_fn)
    with torch.no_grad():
        close(_torch.saved(result.grad_fn, "self"), x.exp())
        close(_torch.saved(result.grad_fn.next_functions[0][0], "result"), x.exp())
    checkpoints.forget()
    assert len(runs) == 2
    close(torch.autograd.grad(result.sum(), x)[0], x.exp().cos() * x.exp())


def test_a_region_that_can_be_recomputed_only_once_is_left_to_autograd(x):
    result = checkpoint(torch.sin, x, use_reentrant=False, debug=True)
    with pytest.raises(UnsupportedError, match="debug=True"):
        _torch.saved(result.grad_fn, "self")
    close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_a_selective_checkpoint_can_be_recomputed_again(x):
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.cos.default])  # noqa: E731
    result = checkpoint(lambda x: x.cos().cos().sin(), x, use_reentrant=False, context_fn=contexts)
    close(_torch.saved(result.grad_fn, "self"), x.cos().cos())
    for _ in range(2):
        close(torch.autograd.grad(result.sum(), x, retain_graph=True)[0], x.cos().cos().cos() * x.cos().sin() * x.sin())
