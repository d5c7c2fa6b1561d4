"""Random chains of operations on tensors whose axes all have the batch's length, so that no size gives an axis away."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import CoupledSamplesError
from backjac.extensions import BatchGrad, BatchL2Grad, DiagGGNExact
from test.reference import loop

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")


def grouped(h, layer):
    return layer(h.flatten(0, 1)).view_as(h)


def written(h, index, value):
    h = h.clone()
    h[index] = value
    return h


#: From ``h [N, N, N]``, with the samples on axis 0, to the same. ``p(*shape)`` is a parameter, or computed from one.
WITHIN = {
    "linear": lambda h, p, n, r: F.linear(h, p(n, n), p(n)),
    "left": lambda h, p, n, r: p(n, n) @ h,
    "square": lambda h, p, n, r: h @ h.mT / n,
    "einsum": lambda h, p, n, r: torch.einsum(
        r.choice(["nab,abc->nac", "nab,cab->ncb", "nab,bac->nca"]), h, p(n, n, n)
    ),
    "scale": lambda h, p, n, r: h * p(*r.choices([1, n], k=r.randint(0, 3))),
    "shift": lambda h, p, n, r: torch.add(p(*r.choices([1, n], k=r.randint(0, 3))), h, alpha=r.choice([1, 2])),
    "where": lambda h, p, n, r: torch.where(h > 0, h, p(n, 1)),
    "vector": lambda h, p, n, r: h + (h @ p(n)).unsqueeze(r.choice([1, 2])),
    "softmax": lambda h, p, n, r: h.softmax(r.choice([1, -1])),
    "relu": lambda h, p, n, r: h.relu(),
    "reduce": lambda h, p, n, r: h + r.choice([h.sum, h.amax, h.logsumexp])(r.choice([1, -1]))[:, None],
    "select": lambda h, p, n, r: h * h.select(r.choice([1, 2]), -1)[..., None],
    "token": lambda h, p, n, r: torch.cat([p(1, 1, n).expand(n, 1, n), h], 1)[:, :n],
    "stack": lambda h, p, n, r: torch.stack(h.unbind(r.choice([1, 2]))[::-1], r.choice([1, 2])),
    "rows": lambda h, p, n, r: torch.stack([row @ p(n, n) + p(n) for row in h]),
    "halves": lambda h, p, n, r: torch.cat([part * p(n) for part in h.chunk(2)]),
    "twice": lambda h, p, n, r: torch.mul(*F.linear(torch.cat([h, h.mT]), p(n, n)).chunk(2)),
    "pick": lambda h, p, n, r: h + h[torch.arange(n), torch.tensor(r.choices(range(n), k=n))][:, None],
    "diagonal": lambda h, p, n, r: h + h.diagonal(0, 1, 2)[:, None],
    "sort": lambda h, p, n, r: (h + 1e-3 * p(n, n)).sort(r.choice([1, 2]))[0],
    "lookup": lambda h, p, n, r: h + r.choice([lambda i, t: t[i], F.embedding])(h.argmax(-1), p(n, n)),
    "one_lookup": lambda h, p, n, r: h + p(n, n)[h[:, 0].argmax(-1)][:, None],
    "convolve": lambda h, p, n, r: F.conv1d(h, p(n, n, 3), p(n), padding=1),
    "unbatched": lambda h, p, n, r: F.avg_pool2d(h, 3, 1, 1),
    "layer_norm": lambda h, p, n, r: F.layer_norm(h, (n,), p(n), p(n), eps=0.1),
    "instance_norm": lambda h, p, n, r: F.instance_norm(h.repeat(1, 1, 2), weight=p(n), bias=p(n), eps=0.1)[..., :n],
    "attend": lambda h, p, n, r: F.scaled_dot_product_attention(p(n, n).expand(n, n, n), h, h),
    "write": lambda h, p, n, r: written(h, (slice(None), 0), p(n)),
    "mask": lambda h, p, n, r: written(h, (m := h[..., 0] > 0), F.linear(h[m], p(n, n), p(n))),
    "prelu": lambda h, p, n, r: F.prelu(h, p(n)),
}

#: These treat the entries of the last axis together, and all others apart.
LAST_AXIS = [
    lambda h, p, n: F.linear(h, p(n, n), p(n)),
    lambda h, p, n: grouped(h, lambda rows: (p(n, n) @ rows.T).T),
    lambda h, p, n: grouped(h, lambda rows: F.conv1d(rows[:, None], p(1, 1, 3), p(1), padding=1)),
    lambda h, p, n: F.layer_norm(h, (n,), p(n), p(n), eps=0.1),
    lambda h, p, n: h * p(n, n) + p(n, 1, 1),
    lambda h, p, n: h + p(n),
    lambda h, p, n: h @ p(n, n, n),
    lambda h, p, n: torch.stack([part.cumsum(-1) * p(n) for part in h]),
]


def rearranged(h, p, n, r):
    """Move the rows about, apply a layer, and move them back."""
    order = torch.tensor(r.sample(range(n * n), n * n), device=h.device)
    first, dim = torch.tensor(r.sample(range(n), n), device=h.device), r.choice([0, 1])
    there, back = r.choice(
        [
            (lambda t: t.transpose(0, 1),) * 2,
            (lambda t: t.flip(0),) * 2,
            (lambda t: t.roll(1, 0), lambda t: t.roll(-1, 0)),
            (lambda t: t.index_select(dim, first), lambda t: t.index_select(dim, first.argsort())),
            (lambda t: grouped(t, lambda rows: rows[order]), lambda t: grouped(t, lambda rows: rows[order.argsort()])),
        ]
    )
    inner = rearranged(there(h), p, n, r) if r.random() < 0.3 else r.choice(LAST_AXIS)(there(h).contiguous(), p, n)
    return back(inner.contiguous()).contiguous()


ACROSS = [
    lambda h: h.transpose(0, 1),
    lambda h: h.permute(2, 0, 1),
    lambda h: h.softmax(0),
    lambda h: h - h.mean(0),
    lambda h: h + h.sum(1),
    lambda h: h + h[0],
    lambda h: h * h.roll(1, 0),
    lambda h: h.cumsum(0),
    lambda h: h @ h[:, 0],
    lambda h: h.flip(0),
]


class Chain(nn.Module):
    """The same seed gives the same operations. The first call makes the parameters."""

    def __init__(self, seed, mixes):
        super().__init__()
        self.seed, self.mixes, self.weights = seed, mixes, nn.ParameterDict()

    def forward(self, x):
        r, n = random.Random(self.seed), len(x)

        def p(*shape):
            name = f"{'x'.join(map(str, shape))}_{r.randrange(3)}"
            if name not in self.weights:
                self.weights[name] = nn.Parameter(torch.randn(shape, dtype=x.dtype).to(x.device))
            return r.choice([lambda w: w] * 3 + [torch.tanh, lambda w: w.flip(list(range(w.dim())))])(
                self.weights[name]
            )

        history = [F.linear(x, p(n, n))]
        for _ in range(r.randint(2, 5)):
            operation = rearranged if r.random() < 0.25 else r.choice(list(WITHIN.values()))
            h = operation(history[-1].contiguous(), p, n, r)
            h = r.choice(ACROSS)(h) if self.mixes and r.random() < 0.3 else h
            history.append(h.sin() + r.choice(history) if r.random() < 0.3 else h)
        return history[-1].sin()[:, r.choice([0, slice(None)])]


def check(seed, samples, mixes, device, values=0):
    torch.manual_seed(seed + 1000 * values)
    model, x = (
        backjac.extend(Chain(seed, mixes), batch_dim=0 if mixes else None),
        torch.randn(samples, samples, samples, dtype=torch.float64).to(device),
    )
    output = model(x).reshape(samples, -1)
    jacobian = loop(output.flatten(), model)
    rows = {name: J.reshape(*output.shape, -1) for name, J in jacobian.items()}
    grads = {name: torch.einsum("nc,ncp->np", output.detach(), J) for name, J in rows.items()}
    with backjac.extract(BatchGrad(), BatchL2Grad(), DiagGGNExact()):
        (output.square().sum() / 2).backward()
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.grad_batch.reshape(samples, -1), grads[name], rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(p.batch_l2, grads[name].square().sum(1), rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(p.diag_ggn_exact, jacobian[name].square().sum(0), rtol=1e-9, atol=1e-9)
        total = torch.zeros_like(p) if p.grad is None else p.grad
        torch.testing.assert_close(total, p.grad_batch.sum(0), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_independent_samples_are_never_refused(seed, device):
    check(seed, 1 + seed % 3, False, device)


@pytest.mark.parametrize("seed", range(30))
def test_mixed_samples_are_refused_or_right(seed, device):
    with contextlib.suppress(CoupledSamplesError):
        check(seed, 2 + seed % 2, True, device)
