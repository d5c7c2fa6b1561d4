import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from test.derivatives.checks import assert_right, dims, per_axis, randn


@pytest.mark.parametrize("kind", ["Zero", "Constant", "Reflection", "Replication", "Circular"])
@settings(max_examples=12)
@given(count=dims, batched=st.booleans(), data=st.data())
def test_padding(device, kind, count, batched, data):
    widths = data.draw(per_axis(2 * count, -1, 2) | st.integers(-1, 2))
    layer = getattr(nn, f"{kind}Pad{count}d")(widths, *[0.7] * (kind == "Constant"))
    assert_right(layer, randn(*[2] * batched, 2 if count < 3 else 1, *(4, 3, 3)[:count]), device, batched)


def test_margins_wider_than_the_input(device):
    assert_right(nn.ReplicationPad1d((5, 3)), randn(2, 2, 2), device)
    assert_right(nn.CircularPad2d((2, 2, 3, 0)), randn(2, 2, 3, 2), device)
