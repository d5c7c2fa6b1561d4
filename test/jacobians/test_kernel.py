import collections
import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import backjac
from backjac.blocks import Block
from backjac.errors import BatchError, CoupledSamplesError
from test import reference
from test.jacobians.checks import assert_close
from test.zoo import Net

VARIANTS = {
    "full": lambda kernel: kernel,
    "diagonal": lambda kernel: kernel.diagonal(0, 2, 3),
    "trace": lambda kernel: kernel.diagonal(0, 2, 3).sum(2),
}


def expected_kernel(model, *batches):
    jacobians = ({name: J.flatten(1, 2) for name, J in reference.param_jacobian(model, x).items()} for x in batches)
    return reference.kernel(*jacobians)


class Masked(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, x, mask, scale=1.0):
        return self.core(x * mask * scale)


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize(("tile_size", "chunk_size"), [(None, None), (2, None), (None, 3), (3, 1)])
def test_kinds_and_tiles(kind, tile_size, chunk_size, model, randn):
    x1, x2, options = randn(7, 3), randn(4, 3), {"kind": kind, "tile_size": tile_size, "chunk_size": chunk_size}
    assert_close(backjac.ntk(model, x1, **options), VARIANTS[kind](expected_kernel(model, x1)))
    assert_close(backjac.ntk(model, x1, x2, **options), VARIANTS[kind](expected_kernel(model, x1, x2)))


@pytest.mark.parametrize("kind", VARIANTS)
def test_tiles_shrink_with_the_memory(kind, model, x):
    expected, sizes = VARIANTS[kind](expected_kernel(model, x)), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    with mock.patch("backjac.jacobians.kernel.working_bytes", return_value=1):
        assert_close(backjac.ntk(model, x, kind=kind), expected)
    assert set(sizes[1:]) == {2}


def test_linear_weights_stay_factored(build, randn):
    model = build(nn.Linear(64, 64, bias=False), nn.Tanh(), nn.Linear(64, 32, bias=False))
    x = randn(4, 64)
    with mock.patch.object(Block, "dense", side_effect=AssertionError):
        found = backjac.ntk(model, x, outputs=slice(2))
    assert_close(found, reference.kernel(reference.param_jacobian(Net(lambda m, x: m.core(x)[:, :2], core=model), x)))


def test_chosen_outputs_and_parameters_and_a_single_sample(model, x):
    jacobian = reference.param_jacobian(model, x)["0.weight"].flatten(1, 2)[:, [3, 1]]
    found = backjac.ntk(model, x[:1], x, outputs=[3, 1], params=["0.weight"])
    assert_close(found, reference.kernel({"": jacobian})[:1])


def test_further_arguments_are_cut_with_the_samples(model, x, randn):
    mask, other, scale = randn(6, 3), randn(6, 3), randn(3)
    masked, options = Masked(model), {"scale": scale, "tile_size": 2}
    assert_close(backjac.ntk(masked, x, mask=mask, **options), expected_kernel(model, x * mask * scale))
    expected = expected_kernel(model, x * mask * scale, x * other * scale)
    assert_close(backjac.ntk(masked, x, x, mask, args2=[other], **options), expected)
    assert_close(backjac.ntk(masked, x, x, mask=mask, kwargs2={"mask": other}, **options), expected)
    with pytest.raises(ValueError, match="x2 needs its own"):
        backjac.ntk(masked, x, x, mask)
    with pytest.raises(ValueError, match="no x2"):
        backjac.ntk(masked, x, None, mask, args2=[other])


class Scaled(Masked):
    def forward(self, x, scales):
        scales = getattr(scales, "scales", scales)
        return self.core(torch.stack([row * float(scale) for row, scale in zip(x, scales)]))


HOLDERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "named tuple": lambda values: collections.namedtuple("Box", "scales")(torch.tensor(values)),
    "dataclass": lambda values: dataclasses.make_dataclass("Box", ["scales"], frozen=True)(torch.tensor(values)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_a_value_for_each_sample_is_cut(holder, model, x):
    values = [1, 1, 2, 3, 4, 5]
    scales, expected = HOLDERS[holder](values), expected_kernel(model, x * x.new_tensor(values)[:, None])
    assert_close(backjac.ntk(Scaled(model), x, scales=scales, tile_size=2), expected)
    with pytest.raises(ValueError, match="x2 needs its own"):
        backjac.ntk(Scaled(model), x, x, scales)


def test_hidden_values_for_each_sample_are_refused(model, x):
    hidden = Net(lambda m, x: m.core(x, range(1, 7)), core=Scaled(model))
    with pytest.raises(CoupledSamplesError, match="its place"):
        backjac.ntk(hidden, x, tile_size=2)


def test_sequences_that_are_sorted_by_length(build, randn):
    gru, x, lengths = build(nn.GRU(3, 2))[0], randn(4, 4, 3), [4, 3, 2, 1]

    def last(x, lengths):
        return gru(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]

    expected = reference.kernel(
        {name: reference.shaped_jacobian(last(x, lengths), p) for name, p in gru.named_parameters()}
    )
    assert_close(backjac.ntk(last, x, None, lengths, params=gru.named_parameters(), tile_size=2), expected)


def test_a_module_behind_a_function_keeps_its_buffers(build, randn):
    model = build(nn.InstanceNorm1d(2, affine=True, track_running_stats=True))
    backjac.ntk(lambda x: model(x), randn(4, 2, 3), params=model.parameters(), tile_size=2)
    assert not model[0].running_mean.any()


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda x, table: x * table[:3, 0], BatchError),
        (lambda x, table: (x @ table.T).softmax(1) @ table, CoupledSamplesError),
    ],
)
def test_a_shared_argument_with_as_many_rows_as_samples(use, error, model, x, randn):
    net, table = Net(None, core=model), randn(6, 3)
    net.forward = lambda x, table: model(use(x, table))
    with pytest.raises(error, match="functools.partial"):
        backjac.ntk(net, x, table=table, tile_size=2)
    found = backjac.ntk(functools.partial(net, table=table), x, tile_size=2)
    assert_close(found, expected_kernel(model, use(x, table)))


def test_a_parameter_among_the_arguments_is_not_cut(randn):
    x, w = randn(4, 4), randn(4, 1, requires_grad=True)
    assert_close(backjac.ntk(torch.matmul, x, None, w, params=[w], kind="trace", tile_size=2), x @ x.T)


def test_dropout_draws_one_mask_for_each_sample(build, randn):
    model, x, seen = build(nn.Dropout(0.5), nn.Linear(40, 1, bias=False)), randn(6, 40), {}

    def record(_, args, output):
        seen.setdefault(tuple(args[0][:, 0].tolist()), output)

    model[0].register_forward_hook(record)
    kernel = backjac.ntk(model, x, kind="trace", tile_size=2)
    dropped = torch.cat([seen[tuple(tile[:, 0].tolist())] for tile in x.split(2)])
    assert_close(kernel, dropped @ dropped.T)
    assert not torch.equal(dropped[:2] == 0, dropped[2:4] == 0)


@pytest.mark.parametrize("prepare", [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x + random.random()])
def test_what_tiles_would_change_is_refused(prepare, model, x):
    random.seed(0)
    with pytest.raises(CoupledSamplesError, match="tile_size=6"):
        backjac.ntk(Net(lambda m, x: m.core(prepare(x)), core=model), x, tile_size=2)


def test_one_tile_accepts_a_preparation_across_the_batch(model, x):
    centred = Net(lambda m, x: m.core(x - x.mean(0)), core=model)
    assert_close(backjac.ntk(centred, x, tile_size=6), expected_kernel(centred, x))


def test_outputs_that_are_padded_to_the_tile_are_refused(model, x):
    padded = Net(lambda m, x: m.core(x).flatten(1)[:, : len(x)], core=model)
    with pytest.raises(BatchError, match=r"\[2\] in one tile, but \[3\]"):
        backjac.ntk(padded, x[:5], tile_size=2)


def test_bad_arguments(model, x, build, randn):
    with pytest.raises(ValueError, match="kind must be"):
        backjac.ntk(model, x, kind="diag")
    with pytest.raises(ValueError, match="tile_size.*at least 2"):
        backjac.ntk(model, x, tile_size=1)
    with pytest.raises(TypeError, match="x2 must be a tensor"):
        backjac.ntk(model, x, "trace")
    with pytest.raises(ValueError, match="2 outputs.*has 3"):
        backjac.ntk(build(nn.Linear(3, 1)), randn(2, 2, 3), randn(2, 3, 3))
    with pytest.raises(BatchError, match="6 samples went into the model, but 24"):
        backjac.ntk(nn.Sequential(model, nn.Flatten(0)), x, batch_dim=0)
