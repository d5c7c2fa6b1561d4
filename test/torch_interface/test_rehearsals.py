"""`Rehearsal` reads the tags and the schemas of ATen's operators."""

import pytest
import torch
import torch.nn.functional as F

from backjac._torch.rehearsals import Rehearsal


def refuse(name):
    raise LookupError(name)


@pytest.mark.parametrize(
    "noisy",
    [
        F.dropout,
        lambda x: torch.native_dropout(x, 0.5, True)[0],
        lambda x: F.rrelu(x, training=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: x + torch.rand_like(x) + torch.randn(x.shape) + torch.randint(2, 9, x.shape),
        lambda x: torch.normal(x, 2.0) + x.clone().uniform_(1, 2) + x.clone().exponential_(),
        lambda x: torch.bernoulli(x.sigmoid())[..., torch.randperm(4)],
        lambda x: torch.multinomial(x[:, 0].exp(), 2),
    ],
)
def test_a_row_meets_the_same_numbers_in_any_batch(noisy):
    x = torch.randn(5, 3, 4)
    with Rehearsal({}, refuse):
        torch.testing.assert_close(noisy(x)[2:3], noisy(x[2:3]))


@pytest.mark.parametrize("write", [lambda w: w.data[0].add_(1), lambda w: torch._foreach_mul_([w.detach()], 2)])
def test_a_write_into_a_weight_is_stopped_before_it_happens(write):
    weight = torch.nn.Parameter(torch.ones(3))
    with Rehearsal({"w": weight}, refuse), pytest.raises(LookupError, match="w"):
        write(weight)
    assert weight.tolist() == [1, 1, 1]
