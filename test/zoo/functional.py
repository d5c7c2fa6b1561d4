"""Operations written in ``forward``."""

import torch
import torch.nn.functional as F

from test.zoo.build import C, L, Net, add, classify, randn, spatial


def two_linears(name, fn, hidden=6, into_head=6):
    add(name, lambda: classify(Net(fn, a=L(4, hidden), head=L(into_head, C)), randn(5, 4)))


def _chunk_gate(m, x):
    value, gate = m.a(x).chunk(2, dim=1)
    return m.head(value * gate.sigmoid())


def _einsum(m, x):
    h = m.a(x).view(-1, 2, 3)
    return m.head(torch.einsum("nik,njk->nij", h, h).flatten(1))


two_linears("func/relu", lambda m, x: m.head(F.relu(m.a(x))))
two_linears("func/scaled_logits", lambda m, x: m.head(m.a(x)) / 0.5)
two_linears("func/cat", lambda m, x: m.head(torch.cat([m.a(x), x], 1)), into_head=10)
two_linears("func/chunk_gate", _chunk_gate, into_head=3)
two_linears("func/view_mean", lambda m, x: m.head(m.a(x).view(-1, 2, 3).mean(1)), into_head=3)
two_linears("func/einsum", _einsum, into_head=4)
two_linears("func/index_repeated", lambda m, x: m.head(m.a(x)[:, [0, 2, 2, 5]]), into_head=4)
two_linears("func/linear_on_child_weights", lambda m, x: m.head(F.linear(x, m.a.weight, m.a.bias)))
spatial("func/interpolate", (3, 3), lambda: Net(lambda m, x: F.interpolate(x, size=(4, 5), mode="bilinear")))
