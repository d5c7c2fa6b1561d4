"""Losses and their options."""

import torch
from torch import nn

from test.zoo.build import C, Case, L, Seq, add, randn


def objective(name, loss, target, extra_axis=False, log_softmax=False):
    """Test ``loss()`` on a plain network with output [5, C], or [5, C, 3]."""

    def build():
        if extra_axis:
            model, x = Seq(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Conv1d(3, C, 1)), randn(5, 2, 4)
        else:
            model, x = Seq(L(3, 5), nn.Tanh(), L(5, C)), randn(5, 3)
        if log_softmax:
            model.append(nn.LogSoftmax(1))
        return Case(model, x, target(), loss())

    add("loss/" + name, build)


def _weights():
    return torch.tensor([0.2, 1.0, 3.0, 0.6])


def _labels():
    return torch.tensor([0, 2, 1, 2, 3])


def _padded_labels():
    return torch.tensor([[0, 1, 2], [3, -100, -100], [2, 2, -100], [-100, -100, -100], [1, 0, 3]])


def _bits():
    return (torch.rand(5, C) > 0.5).double()


CE, BCE = nn.CrossEntropyLoss, nn.BCEWithLogitsLoss
objective("mse_sum", lambda: nn.MSELoss(reduction="sum"), lambda: randn(5, C))
objective("mse_mean", nn.MSELoss, lambda: randn(5, C))
objective("mse_extra_axes", nn.MSELoss, lambda: randn(5, C, 3), extra_axis=True)
objective("ce_sum", lambda: CE(reduction="sum"), _labels)
objective("ce_class_weights", lambda: CE(_weights()), _labels)
objective("ce_ignore_index_default", CE, lambda: torch.tensor([0, -100, 1, 2, -100]))
objective("ce_ignore_index_0", lambda: CE(ignore_index=0), _labels)
objective("ce_label_smoothing", lambda: CE(label_smoothing=0.2), _labels)
objective("ce_soft_targets", CE, lambda: randn(5, C).softmax(1))
objective("ce_soft_targets_weights", lambda: CE(_weights()), lambda: randn(5, C).softmax(1))
objective("ce_extra_axes", CE, lambda: torch.randint(C, (5, 3)), extra_axis=True)
objective("ce_padded_tokens", CE, _padded_labels, extra_axis=True)
objective("ce_weights_smoothing_padded", lambda: CE(_weights(), label_smoothing=0.1), _padded_labels, extra_axis=True)
objective("bce", BCE, _bits)
objective("bce_pos_weight", lambda: BCE(pos_weight=_weights()), _bits)
objective("bce_soft_labels", BCE, lambda: torch.rand(5, C))
objective("nll_after_log_softmax", nn.NLLLoss, _labels, log_softmax=True)
objective("huber", lambda: nn.HuberLoss(delta=0.7), lambda: randn(5, C))
