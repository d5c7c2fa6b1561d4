"""Layers whose axis 0 is not the batch."""

import torch
from torch import nn

from test.zoo.build import C, L, N, Net, case, classify, randn, sequence


def positions(ids):
    return lambda: Net(lambda m, x: x + m.pos(ids(x)), pos=nn.Embedding(6, 4))


def _arange(x):
    return torch.arange(x.shape[1], device=x.device)


def _time_major():
    return Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=L(4, 3))


sequence("axis/folded_batch", lambda: Net(lambda m, x: m.a(x.view(-1, 4)).view(x.shape[0], -1), a=L(4, 3)))
sequence("axis/time_major_linear", _time_major)
sequence("axis/time_major_linear_T_eq_N", _time_major, length=N)
sequence("axis/positions_unbatched", positions(_arange))
sequence("axis/positions_unbatched_T_eq_N", positions(_arange), length=N)
sequence("axis/positions_batch1_broadcast", positions(lambda x: _arange(x)[None]))


@case("axis/sorted_then_unsorted")
def _():
    def forward(m, x):  # as done before packing sequences, or dispatching to experts
        order = x[:, 0].argsort()
        return m.head(m.a(x[order]).tanh()[order.argsort()])

    x = randn(5, 4)
    x[:, 0] = torch.tensor([1.0, -0.5, 0.3, -1.2, 0.8])
    return classify(Net(forward, a=L(4, 6), head=L(6, C)), x)
