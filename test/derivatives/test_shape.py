import pytest
from torch import nn

from test.derivatives.checks import assert_right, randn


@pytest.mark.parametrize("layer", [nn.Identity(), nn.Flatten(), nn.Flatten(1, 2), nn.Unflatten(-1, (2, 2))], ids=repr)
def test_reshape(device, layer):
    assert_right(layer, randn(2, 3, 2, 4), device)


def test_flattening_the_batch_axis(device):
    assert_right(nn.Flatten(0), randn(2, 3), device, batched=False)
