"""The forms of data, the weight of each batch, and what is reported."""

import collections
import contextlib
import itertools
import random
from dataclasses import make_dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import backjac
from backjac.errors import BatchError, NondeterminismError, NonFiniteError
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense
from test.zoo import CASES, Net


@pytest.fixture
def case(device):
    return dense.small(device)


def loader(case, **options):
    return DataLoader(TensorDataset(case.x.cpu(), case.y.cpu()), batch_size=3, **options)


FORMS = {
    "batch as a list": lambda c: [c.x, c.y],
    "one batch in a list": lambda c: [(c.x, c.y)],
    "two batches": lambda c: dense.batches(c, 4),
    "iterator": lambda c: iter(dense.batches(c)),
    "loader": loader,
    "shuffling loader": lambda c: loader(c, shuffle=True),
    "loader with a generator": lambda c: loader(c, shuffle=True, generator=torch.Generator()),
    "positional": lambda c: ((c.x,), c.y),
    "keywords": lambda c: [({"input": x}, y) for x, y in dense.batches(c)],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form, case):
    operator, expected = dense.build(GGN, case, FORMS[form](case)), reference.ggn_matrix(case)
    for _ in range(2):
        dense.close(dense.matrix(operator), expected)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("loss/")])
def test_uneven_batches_under_every_loss(name, device):
    case = CASES[name]().to(device)
    data = dense.batches(case, 1)[:2] + [(case.x[2:], case.y[2:])]  # under ignore_index, one counts for nothing
    dense.close(dense.build(Hessian, case, data).diagonal(), reference.hessian_matrix(case).diagonal())
    dense.close(dense.matrix(dense.build(Fisher, case, data)), reference.fisher_matrix(case))


def masked(output, y):
    return (F.cross_entropy(output, y, reduction="none") * (y != 1)).sum() / (y != 1).sum()


FUNCTIONS = {
    "function": F.cross_entropy,
    "ignored labels": lambda f, y: F.cross_entropy(f, y, ignore_index=1),
    "halved sum": lambda f, y: F.cross_entropy(f, y, reduction="sum") / 2,
    "divided by len": lambda f, y: (f - y[:, None]).square().sum() / 2 / len(y),
    "mean inside a sum": lambda f, y: (f - y[:, None]).square().mean(1).sum(),
    "sum inside a mean": lambda f, y: (f - y[:, None]).square().mean(0).sum(),
    "mask": masked,
    "two means": lambda f, y: F.cross_entropy(f / 3, y) + 0.1 * f.square().mean(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reduction_of_a_function_is_found_out(name, case):
    case = replace(case, loss=FUNCTIONS[name], y=case.y.new_tensor([1, 1, 0, 1, 2, 3, 0]))
    dense.close(dense.matrix(dense.build(GGN, case, dense.batches(case))), reference.ggn_matrix(case))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_perfect_fit(reduction, case):
    case.loss, case.y = nn.MSELoss(reduction=reduction), case.model(case.x).detach()
    data = [(x, case.model(x).detach()) for x in case.x.split(4)]
    dense.close(dense.matrix(dense.build(GGN, case, data)), reference.ggn_matrix(case))


@pytest.mark.parametrize("guard", [lambda count: count.clamp(min=1), lambda count: max(int(count), 1)])
def test_a_batch_with_an_empty_mask_counts_for_nothing(guard, case):
    case.y = case.y.new_tensor([0, 2, 1, 1, 1, 3, 0])
    case.loss = lambda f, y: F.cross_entropy(f, y, ignore_index=1, reduction="sum") / guard((y != 1).sum())
    dense.close(dense.matrix(dense.build(GGN, case, dense.batches(case))), reference.ggn_matrix(case))


def test_a_denominator_that_depends_on_the_outputs(case):
    case.loss = lambda f, y: (f - y[:, None]).square()[f < f.new_tensor([9, 0.2, 0.2, 0.2])].mean()
    dense.close(dense.matrix(dense.build(Hessian, case, dense.batches(case))), reference.hessian_matrix(case))


@pytest.mark.parametrize("size", [2, 7])
def test_data_that_the_model_changes_in_place(size, case):
    case.model.insert(0, nn.LeakyReLU(0.3))
    expected, before, case.model[0].inplace = reference.ggn_matrix(case), case.x.clone(), True
    dense.close(dense.matrix(dense.build(GGN, case, dense.batches(case, size))), expected)
    assert torch.equal(case.x, before)


def test_dataclasses_and_data_from_inference_mode(case):
    box = make_dataclass("box", ["value"], frozen=True)
    with torch.inference_mode():
        data = [(box(x.clone()), box(y.clone())) for x, y in dense.batches(case)]
    model = Net(lambda m, x: box(m.net(x.value)), net=case.model)
    dense.close(dense.matrix(GGN(model, lambda f, y: case.loss(f.value, y.value), data)), reference.ggn_matrix(case))


@pytest.mark.parametrize("reduce", [torch.mean, lambda e: e.mean(0).sum(), lambda e: e.sum(0).mean()])
def test_samples_on_another_axis(reduce, case):
    x, y = case.x.new_empty(2, 7, 3).normal_(), case.x.new_empty(2, 7, 4).normal_()
    case = replace(case, x=x, y=y, loss=lambda f, y: reduce((f - y).square()))
    expected, data = reference.hessian_matrix(case), list(zip(x.split(3, 1), y.split(3, 1)))
    dense.close(dense.matrix(Hessian(backjac.extend(case.model, batch_dim=1), case.loss, data)), expected)


def test_a_penalty_under_a_mean_counts_once(case):
    case.loss = lambda f, y: F.cross_entropy(f, y) + case.model[0].weight.square().mean()
    dense.close(dense.matrix(dense.build(Hessian, case, dense.batches(case))), reference.hessian_matrix(case))


def test_a_small_penalty_under_a_sum_is_not_counted_for_each_batch(case):
    case.loss = lambda f, y: F.cross_entropy(f, y, reduction="sum") + 1e-6 * case.model[0].weight.square().sum()
    with pytest.raises(ValueError, match="penalty to a sum"):
        dense.build(Hessian, case, dense.batches(case))


UNCLEAR = {
    "behaves as neither": lambda f, y: f.square().sum().sqrt(),
    "unrelated denominators": lambda f, y: F.cross_entropy(f, y, ignore_index=1) + f.square().mean(),
    "fails on a batch": lambda f, y: F.cross_entropy(f.view(2, 4), y),
    "gradient is zero": lambda f, y: (f - f.detach()).square().sum(),
    "root of a mean": lambda f, y: F.cross_entropy(f, y).sqrt(),
    "depends on the others": lambda f, y: F.cross_entropy(f - f.mean(0), y),
    "differs between batches": lambda f, y: (f.square() * (y > 0)[:, None]).mean() / (y > 0).double().mean(),
    "other operations": lambda f, y: F.cross_entropy(f, y) if y[0] else F.cross_entropy(f / 2, y),
}


@pytest.mark.parametrize("why", UNCLEAR)
def test_an_unclear_reduction_is_never_guessed(why, case):
    case = replace(case, loss=UNCLEAR[why], x=case.x[:4], y=case.y.new_tensor([0, 1, 2, 3]))
    with pytest.raises(ValueError, match=f"Cannot tell.*{why}.*Pass reduction="):
        dense.build(GGN, case, dense.batches(case))


@pytest.mark.parametrize(
    ("loss", "reduction"),
    [
        (lambda f, y: f.square().sum() * (1 / len(y)), "mean"),
        (FUNCTIONS["ignored labels"], "mean"),
        (FUNCTIONS["halved sum"], "sum"),
        (masked, lambda x, y: (y != 1).sum()),
    ],
)
def test_a_stated_reduction(loss, reduction, case):
    case = replace(case, loss=loss, y=case.y.new_tensor([1, 1, 0, 1, 2, 3, 0]))
    dense.close(
        dense.matrix(dense.build(GGN, case, dense.batches(case), reduction=reduction)), reference.ggn_matrix(case)
    )


def test_structured_outputs_and_targets(case):
    pair = collections.namedtuple("pair", "logits name")
    model = Net(lambda m, x: {"head": pair(m.net(x), "a")}, net=case.model)
    data = [(x, {"labels": y, "tags": ("a", "b")}) for x, y in dense.batches(case)]
    operator = GGN(model, lambda f, y: F.cross_entropy(f["head"].logits, y["labels"]), data)
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))


def test_a_language_model_that_computes_its_own_loss(device):
    case = CASES["hf/gpt2"]().to(device)
    core, labels = case.model.core, case.x.clone()
    labels[0, 2:] = -100
    data = [({"input_ids": case.x[rows], "labels": labels[rows]}, None) for rows in (slice(1), slice(1, 3))]
    with pytest.raises(ValueError, match="Pass reduction="):
        GGN(core, lambda output, _: output.loss, data)
    operator = GGN(core, lambda output, _: output.loss, data, reduction="mean")
    jacobian, hessian = reference.ggn_parts(
        replace(case, loss=lambda f, _: F.cross_entropy(f[..., :-1], labels[:, 1:]))
    )
    vector = torch.randn_like(jacobian[0])
    dense.close(operator @ vector, jacobian.T @ (hessian @ (jacobian @ vector)), 1e-5)  # its loss is in float32


@pytest.mark.parametrize("mapping", [dict, collections.UserDict])
@pytest.mark.parametrize("size", [7, 4, 3])
def test_dict_batches_are_data_however_many(size, mapping, case):
    model = Net(None, net=case.model)
    model.forward = lambda x, labels: model.net(x)
    data = [mapping(x=x, labels=y) for x, y in dense.batches(case, size)]
    for form in [data, iter(data), *(data if size == 7 else [])]:
        dense.close(dense.matrix(GGN(model, case.loss, form)), reference.ggn_matrix(case))


def test_a_list_of_two_unlike_dicts(case):
    x, y = {"input": case.x}, {"target": case.y}
    dense.close(dense.matrix(GGN(case.model, lambda f, y: case.loss(f, **y), [x, y])), reference.ggn_matrix(case))
    dense.close(
        dense.matrix(GGN(case.model, lambda f, y: case.loss(f, y["target"]), (x, x | y))), reference.ggn_matrix(case)
    )


@pytest.mark.parametrize("extra", [0, 1])
def test_two_dict_batches_with_one_extra_key(extra, case):
    model = Net(None, net=case.model)
    model.forward = lambda x, y, weight=1.0: weight * F.cross_entropy(model.net(x), y, reduction="sum")
    data = [{"x": x, "y": y} for x, y in dense.batches(case, 4)]
    data[extra]["weight"] = 2.0
    weights = torch.where((torch.arange(7) >= 4) == extra, 2, 1).to(case.x)
    case.loss = lambda f, y: weights @ F.cross_entropy(f, y, reduction="none")
    dense.close(
        dense.matrix(Hessian(model, lambda loss, _: loss, data, reduction="sum")), reference.hessian_matrix(case)
    )


@pytest.mark.parametrize("dropout", [False, True])
def test_a_flipped_rounding_inside_the_model_is_no_dropout(dropout, case):
    calls = itertools.count()

    def forward(m, x):
        hidden = m.net[:2](x.float()).bfloat16()
        flips = torch.rand_like(hidden) < 0.5 if dropout else hidden > next(calls) % 2
        return m.net[2]((hidden + hidden * flips / 128).float())

    case.model, case.x = Net(forward, net=case.model.float()), case.x.float()
    with pytest.raises(NondeterminismError) if dropout else contextlib.nullcontext():
        dense.matrix(dense.build(GGN, case))


def test_wrong_arguments_are_named(case):
    with pytest.raises(TypeError, match="no argument 'damping'"):
        dense.build(Kronecker, case, damping=0.1)
    with pytest.raises(TypeError, match="state must be"):
        Kronecker.from_state_dict("factors.pt")


@pytest.mark.parametrize("kind", [GGN, Hessian, Fisher, Kronecker, Diagonal])
def test_dropout_is_reported(kind, case):
    case.model.insert(2, nn.Dropout(0.3))
    with pytest.raises(NondeterminismError, match=r"model\.eval"):
        dense.build(kind, case)
    operator = dense.build(kind, case, dense.batches(case), check_deterministic=False)
    assert torch.equal(dense.matrix(operator), dense.matrix(operator))


@pytest.mark.parametrize("noise", [lambda: float(torch.rand(())), random.Random(0).random])
def test_augmentation_is_reported(noise, case):
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return x + 0.1 * noise(), y

    with pytest.raises(NondeterminismError, match="augmentation"):
        dense.matrix(dense.build(GGN, case, loader(case, collate_fn=collate)))


def test_sampling_under_a_shuffling_loader(case):
    operator = dense.build(Fisher, case, loader(case, shuffle=True), kind="sampled")
    first = dense.matrix(operator)
    torch.rand(3)
    assert torch.equal(dense.matrix(operator), first)

    data = dense.batches(case)
    operator = dense.build(Fisher, case, data, kind="sampled")
    dense.matrix(operator)
    data.reverse()
    with pytest.raises(NondeterminismError, match="another order"):
        dense.matrix(operator)


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        (lambda c: c.x, TypeError, r"\(x, None\)"),
        (lambda c: TensorDataset(c.x, c.y), TypeError, "Wrap it in a DataLoader"),
        (lambda c: [(c.x, c.x, c.y)], TypeError, "3 items"),
        (lambda c: [], BatchError, "no sample"),
        (lambda c: (c.x[:0], c.y[:0]), BatchError, "empty"),
        (lambda c: [(c.x, c.y * 0 - 100)] * 2, BatchError, "no sample"),
        (lambda c: (c.x * torch.nan, c.y), NonFiniteError, "NaN"),
    ],
)
def test_bad_data(data, error, match, case):
    with pytest.raises(error, match=match):
        dense.build(GGN, case, data(case))


@pytest.mark.parametrize("reduction", ["none", lambda x, y: -1])
def test_bad_reduction(reduction, case):
    with pytest.raises(ValueError, match="reduction"):
        dense.build(GGN, case, dense.batches(case), reduction=reduction)


def test_progress(case, capsys):
    dense.build(GGN, case, dense.batches(case)).trace()
    assert not capsys.readouterr().err
    operator = dense.build(GGN, case, dense.batches(case), progress=True)
    operator.solve(operator.diagonal(), 1.0)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("Reading the data", "Summing the diagonal", "Solving"))


def test_a_stated_mean_that_divides_by_a_mask(case):
    case.y[:2], case.loss = -100, lambda f, y: (f[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum()
    operator = dense.build(GGN, case, dense.batches(case, 3), reduction="mean")
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))


def test_a_stated_mean_that_shows_its_count_on_some_batches_only(case):
    case.loss = lambda f, y: sum(F.cross_entropy(row, label) for row, label in zip(f, y)) / len(y)
    with pytest.raises(ValueError, match="on some batches and not on others"):
        dense.build(GGN, case, dense.batches(case, 3), reduction="mean")
    operator = dense.build(GGN, case, dense.batches(case, 3), reduction=lambda x, y: len(y))
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))
