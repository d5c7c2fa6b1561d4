"""Branches, routing, checkpointing and custom Functions."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from test.zoo.build import C, Case, L, N, Net, Seq, case, chain, classify, dense, randn


def _residual_inplace(m, x):
    out = m.b(m.act(m.a(x)))
    out += x
    return out


dense("graph/residual", lambda: Net(lambda m, x: x + m.b(m.act(m.a(x))), a=L(6, 5), act=nn.Tanh(), b=L(5, 6)))
dense("graph/residual_inplace", lambda: Net(_residual_inplace, a=L(6, 5), act=nn.Tanh(), b=L(5, 6)))
dense("graph/two_branches", lambda: Net(lambda m, x: m.a(x) + m.b(x), a=L(6, 3), b=L(6, 3)))


@case("graph/unet")
def _():
    def forward(m, x):
        skip = m.enc(x)
        return m.dec(torch.cat([m.up(m.down(skip)), skip], 1))

    model = Net(
        forward,
        enc=Seq(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh()),
        down=Seq(nn.MaxPool2d(2), nn.Conv2d(2, 3, 3, padding=1), nn.Tanh()),
        up=nn.ConvTranspose2d(3, 2, 2, 2),
        dec=nn.Conv2d(4, 2, 1),
    )
    return Case(model, randn(N, 1, 4, 4), torch.randint(2, (N, 4, 4)), nn.CrossEntropyLoss())


@case("graph/moe_boolean_mask")
def _():
    def forward(m, x):
        gates = m.router(x).softmax(1)
        out = x.new_zeros(x.shape[0], 5)
        for e, expert in enumerate(m.experts):
            mask = (x[:, 0] > 0) == bool(e)
            out[mask] = gates[mask, e : e + 1] * expert(x[mask]).tanh()
        return m.head(out)

    x = randn(5, 4)
    x[:, 0] = torch.tensor([1.0, -0.5, 0.3, -1.2, 0.8])  # each expert gets some samples
    return classify(Net(forward, router=L(4, 2), experts=nn.ModuleList([L(4, 5), L(4, 5)]), head=L(5, C)), x)


class Checkpointed(nn.Module):
    """``block`` under activation checkpointing; references switch ``checkpointing`` off."""

    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant, self.checkpointing = block, reentrant, True

    def forward(self, x):
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.block(x)


class Cube(torch.autograd.Function):
    """Written the common way: ``ctx`` in forward, no vmap or jvp rule."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class OpaqueCube(Cube):
    """Its backward has no derivative."""

    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


dense("graph/checkpoint", lambda: Checkpointed(Seq(L(6, 5), nn.Tanh(), L(5, 3)), False))
dense("graph/checkpoint_reentrant", lambda: Checkpointed(Seq(L(6, 5), nn.Tanh(), L(5, 3)), True))
dense("graph/custom_function", lambda: Net(lambda m, x: Cube.apply(x)))


@case("graph/channels_last")
def _():
    built = chain(randn(N, 2, 5, 5), nn.Conv2d(2, 4, 2), nn.ReLU(), nn.Conv2d(4, 2, 2, groups=2))
    built.model.to(memory_format=torch.channels_last)
    built.x = built.x.contiguous(memory_format=torch.channels_last)
    return built
