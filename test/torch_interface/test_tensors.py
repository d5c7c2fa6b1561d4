"""Tensors, kernels without a public name, and distributions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from backjac import _torch
from backjac._torch import distributions, foreach, kernels

close = torch.testing.assert_close


def test_views_and_versions(device):
    base = torch.zeros(4, device=device)
    view, before = base[1:][1:], _torch.version(base)
    assert _torch.base_of(view) is base and _torch.base_of(base) is None
    assert _torch.is_alias(view, base.detach()) and not _torch.is_alias(view, base.clone())
    view.add_(1)
    assert _torch.version(base) == before + 1


def test_stored_values_need_no_coalescing(device):
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), device=device, check_invariants=True)
    assert _torch.stored_values(sparse).tolist() == [1, 2]


def test_batched_gradients_are_recognised(device):
    x, seen = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(_torch.is_batched(grad)))
    torch.autograd.grad(x.sin(), x, torch.eye(2, device=device), is_grads_batched=True)
    torch.autograd.grad(x.sum(), x)
    assert seen == [True, False]


@pytest.mark.parametrize("count", [1, 2])
def test_a_flat_copy_is_a_copy(count, device):
    tensors = [torch.randn(2, 3, device=device) for _ in range(count)]
    close(flat := _torch.flat_copy(tensors), torch.cat(tensors).flatten())
    assert not _torch.is_alias(flat, tensors[0])
    assert _torch.flat_copy([each[:1, 0] for each in tensors]).stride() == (1,)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (lambda x: x.softmax(1), lambda u, x, y: kernels.softmax_backward(u, y, 1, u.dtype)),
        (lambda x: x.log_softmax(1), lambda u, x, y: kernels.log_softmax_backward(u, y, 1, u.dtype)),
        (lambda x: F.adaptive_avg_pool2d(x, 2), lambda u, x, y: kernels.adaptive_avg_pool2d_backward(u, x)),
        (lambda x: F.adaptive_avg_pool3d(x, 2), lambda u, x, y: kernels.adaptive_avg_pool3d_backward(u, x)),
    ],
)
def test_backward_kernels(forward, backward, device):
    x = torch.randn(2, 3, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    u = torch.randn_like(y := forward(x))
    close(backward(u, x, y), torch.autograd.grad(y, x, u)[0])


def test_a_masked_row_has_a_softmax_of_zeros(device):
    scores = torch.tensor([[0, 0], [-math.inf, -math.inf]], device=device)
    assert kernels.safe_softmax(scores, -1).tolist() == [[0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("name", [name for name in vars(foreach) if name != "private" and name[0] != "_"])
def test_foreach_is_the_method_of_each_tensor(name, device):
    first, second = ([3 * torch.randn(size, device=device) for size in (2, 5)] for _ in range(2))
    arguments = {"abs": [], "trunc": [], "lerp": [second, [0.2, 0.7]], "norm": [math.inf], "clamp_min": [[0.1, 0.2]]}
    arguments = arguments.get(name.rstrip("_"), [second])
    method = getattr(torch.Tensor, name, None) or getattr(torch.Tensor, name.rstrip("_"))
    expected = [
        method(tensor.clone(), *(each[i] if isinstance(each, list) else each for each in arguments))
        for i, tensor in enumerate(first)
    ]
    found = getattr(foreach, name)(first, *arguments)
    close(first if name.endswith("_") else list(found), expected)


def test_what_distributions_keep_without_batch_axes():
    mean = torch.zeros(5, 3)
    low_rank = D.LowRankMultivariateNormal(mean, torch.ones(3, 2), torch.ones(3))
    kept = vars(D.MultivariateNormal(mean, torch.eye(3))) | vars(low_rank)
    assert {name: kept[name].dim() for name in distributions.UNBROADCAST} == distributions.UNBROADCAST


def test_a_distribution_takes_another_batch_shape():
    mixture = D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Normal(torch.zeros(5, 2), 1.0))
    distributions.broadcast_weights(mixture)
    assert mixture.mixture_distribution.probs.shape == (5, 2)
    distributions.set_batch_shape(mixture, torch.Size([1]))
    assert mixture.batch_shape == (1,)


def test_the_attributes_of_a_transform_hold_no_cycle():
    transform = D.ExpTransform()
    inverse = transform.inv
    assert any(part is transform for part in distributions.attributes_of(inverse).values())
    assert not any(callable(part) for part in distributions.attributes_of(transform).values())
