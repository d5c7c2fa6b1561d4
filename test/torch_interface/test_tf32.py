"""`without_tf32` under each way to set TF32. Each runs in a new process: PyTorch's first state cannot be set again."""

import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from torch import backends, nn

import backjac
from backjac._tf32 import without_tf32

SWITCHES = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
OLD = lambda: backends.cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision

SETTINGS = {
    "untouched": lambda: None,
    "inherited": lambda: setattr(backends, "fp32_precision", "tf32"),
    "inherited_off": lambda: setattr(backends, "fp32_precision", "ieee"),
    "inherited_from_cudnn": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "new_matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "new_conv": lambda: setattr(backends.cudnn.conv, "fp32_precision", "tf32"),
    "new_conv_off": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "old_matmul": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "old_cudnn": lambda: setattr(backends.cudnn, "allow_tf32", True),
    "old_cudnn_off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "frozen": backends.disable_global_flags,
}


def in_new_process(function, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(1) as pool:
        return pool.apply(function, args)


def old_switches():
    found = []
    for read in OLD:
        try:
            found.append(read())
        except RuntimeError:
            found.append(None)
    return found


def state():
    """All switches as they read now, and under each setting of the topmost, which shows those that inherit."""
    found = []
    for top in (backends.fp32_precision, "none", "ieee", "tf32"):
        with backends.flags(top):
            found.append([top, backends.cudnn.enabled, old_switches(), [each.fp32_precision for each in SWITCHES]])
    return found


def check_block(setting):
    SETTINGS[setting]()
    before, readable = state(), old_switches()
    for runs_model in (False, True):
        with without_tf32(runs_model):
            active = SWITCHES if backends.cudnn.enabled else SWITCHES[::3]
            assert {each.fp32_precision for each in active} <= {"ieee", "none"}
            if runs_model:
                assert all(now is not None for then, now in zip(readable, old_switches()) if then is not None)
            else:
                assert backends.cudnn.enabled
        assert state() == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_tf32_is_off_in_the_block_and_all_is_as_before_after_it(setting):
    in_new_process(check_block, setting)


class WithFlags(nn.Linear):
    def forward(self, x):
        with backends.cudnn.flags(enabled=False):
            return super().forward(x)


def verify_with_flags(setting):
    SETTINGS[setting]()
    return max(backjac.verify(WithFlags(3, 2), F.mse_loss, torch.eye(4, 3), torch.ones(4, 2)).values())


@pytest.mark.parametrize("setting", ["untouched", "inherited", "old_cudnn"])
def test_verify_takes_a_model_that_uses_the_old_switches(setting):
    assert in_new_process(verify_with_flags, setting) < 1e-5
