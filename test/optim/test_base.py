"""Checkpoints of all four optimizers."""

import io

import numpy as np
import pytest
import torch

from backjac.optim import KFAC, DiagonalNewton, HessianFree, LevenbergMarquardt
from backjac.optim._checkpoints import unpack
from test.optim.training import mlp, train


def stored(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return unpack(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize("make", [KFAC, DiagonalNewton, HessianFree, LevenbergMarquardt])
def test_numpy_scalars_are_stored_as_numbers(make):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": np.float32(0.25)}, {"params": model[2].parameters()}]
    arguments = {} if make is LevenbergMarquardt else {"model": model, "seed": np.int64(3)}
    optimizer = make(**arguments, params=groups, lr=np.float64(0.5), damping=np.float32(0.125))
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: np.sqrt(0.25))
    state = stored(optimizer)
    assert [group["lr"] for group in state["param_groups"]] == [0.125, 0.25] and state["shared"]["damping"] == 0.125


def test_the_initial_rate_is_restored(device):
    """K-FAC's closure steps count a group's rate relative to it."""
    model, twin = mlp(device), mlp(device)
    optimizer, resumed = KFAC(model, lr=0.05), KFAC(twin)
    resumed.load_state_dict(stored(optimizer))
    assert torch.equal(train(twin, resumed, [0], closure=True), train(model, optimizer, [0], closure=True))


def test_a_state_without_defaults_loads():
    state, resumed = stored(KFAC(mlp(), lr=0.05)), KFAC(mlp())
    del state["defaults"]
    resumed.load_state_dict(state)
    assert resumed.param_groups[0]["lr"] == 0.05
