"""The tolerance of these tests."""

import torch

from test.zoo import FLOAT32_INSIDE


def assert_close(actual, expected, name=""):
    tolerance = 1e-5 if name in FLOAT32_INSIDE else 1e-9
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
