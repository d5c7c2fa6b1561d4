"""Every function that takes a model, on inputs that are more than one dense tensor with a row for each sample."""

from collections.abc import Mapping, MutableMapping
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import BatchError, CoupledSamplesError, UnsupportedError
from test import reference
from test.jacobians.checks import assert_close
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning", "ignore:Sparse")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rows_of(output, tensors):
    """``[N, C, *t.shape]`` for each tensor."""
    return [rows.unflatten(0, (len(output), -1)) for rows in reference.gradients(output.flatten(), tensors)]


def flat_jacobian(model, output):
    return reference.jacobian(output, model.parameters()).unflatten(0, (len(output), -1))


def kernel(first, second):
    return torch.einsum("nap,mbp->nmab", first, second)


class Model(nn.Module):
    def __init__(self, forward, first=None):
        super().__init__()
        self.first, self.head, self.function = first or nn.Linear(3, 4), nn.Linear(4, 2), forward
        self.double()

    def forward(self, x, other=None, more=None):
        return self.head(self.function(self.first, x, *(each for each in (other, more) if each is not None)).tanh())


def pooled(layer, x, batch):
    return x.new_zeros(int(batch.max()) + 1, 4).index_add(0, batch, layer(x).tanh())


def graphs(*sizes):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    edges = (batch[:, None] == batch).tril().nonzero().T

    def forward(layer, x, edges, batch):
        return pooled(layer, x.index_add(0, edges[1], x[edges[0]].sin()), batch)

    return Model(forward), (randn(len(batch), 3), edges, batch)


def sets(*sizes):
    x, _, batch = graphs(*sizes)[1]
    return Model(pooled), (x, batch)


def bags(ids, offsets, **options):
    return Model(lambda bag, *x: bag(*x), nn.EmbeddingBag(6, 4, **options)), (torch.tensor(ids), torch.tensor(offsets))


def sparse(layout):
    return Model(lambda layer, x: layer(x)), (randn(5, 3).relu().to_sparse(layout=layout),)


CASES = {
    "two inputs": lambda: (Model(lambda layer, x, time: layer(x) * time), (randn(5, 3), randn(5, 1))),
    "graphs": lambda: graphs(2, 4, 3),
    "two graphs": lambda: graphs(2, 3),
    "many nodes": lambda: graphs(1, 1, 40, 30),
    "sets": lambda: sets(1, 1, 40, 30),
    "bags": lambda: bags([1, 2, 2, 4, 5], [0, 2, 3]),
    "empty bags": lambda: bags([1, 2, 4], [0, 2, 2, 2, 3]),
    "as many bags as entries": lambda: bags([1, 2, 4, 3, 5], [0, 3, 3, 4, 4]),
    "sparse gradients": lambda: bags([1, 2, 2, 4, 5], [0, 2, 3], sparse=True),
    "coo": lambda: sparse(torch.sparse_coo),
    "csr": lambda: sparse(torch.sparse_csr),
    "empty sequences": lambda: (Model(lambda layer, x: layer(x).sum(1) + 1), (randn(5, 0, 3),)),
    "empty texts": lambda: (
        Model(lambda table, x: table(x).sum(1) + 1, nn.Embedding(6, 4)),
        (torch.zeros(5, 0).long(),),
    ),
}
FLOATING = [name for name in CASES if "bags" not in name and name not in ("sparse gradients", "empty texts")]


def forms(inputs):
    """As further arguments, as a tuple and as a dictionary."""
    return [inputs, (inputs,), (dict(zip(["x", "other", "more"], inputs)),)]


@pytest.mark.parametrize("name", CASES)
def test_by_parameters(name):
    model, inputs = CASES[name]()
    expected = flat_jacobian(model, model(*inputs))
    for x, *args in forms(inputs):
        found = backjac.param_jacobian(model, x, *args)
        assert_close(torch.cat([rows.flatten(2) for rows in found.values()], 2), expected)
        for tile_size in (None, 2):
            assert_close(backjac.ntk(model, x, None, *args, tile_size=tile_size), kernel(expected, expected))


@pytest.mark.parametrize("name", FLOATING)
def test_by_the_input(name):
    model, (x, *args) = CASES[name]()
    leaf = x.to_dense().clone().requires_grad_()
    (full,) = rows_of(model(leaf, *args), [leaf])  # [N, C, rows, ...], and each row has one sample
    u, v = randn(*full.shape[:2]), randn(*x.shape)
    assert_close(backjac.input_jacobian(model, x, *args), full.sum(0).movedim(0, 1))
    assert_close(backjac.vjp(model, x, u, *args), torch.tensordot(u, full, 2))
    assert_close(backjac.jvp(model, x, v, *args), full.flatten(2) @ v.flatten())


@pytest.mark.parametrize("name", CASES)
def test_diagnostics_and_attribution(name):
    model, inputs = CASES[name]()
    output = model(*inputs)
    y = randn(*output.shape)
    for (x,) in forms(inputs)[1:]:
        assert max(backjac.verify(model, F.mse_loss, x, y).values()) < 1e-12
        assert list(backjac.explain(model, x)) == list(dict(model.named_parameters()))
    grads = flat_jacobian(model, (output - y).square().mean(1, keepdim=True))[:, 0]
    assert_close(backjac.influence(model, F.mse_loss, (inputs, y), (inputs, y)), grads @ grads.T)


def test_several_inputs_give_a_result_for_each():
    model = Model(lambda layer, x, time, index: layer(x) * time + index[:, None])
    x, time, index = randn(5, 3).requires_grad_(), randn(5, 1).requires_grad_(), torch.arange(5)
    by_x, by_time = (full.sum(0).movedim(0, 1) for full in rows_of(model(x, time, index), [x, time]))
    assert_close(backjac.input_jacobian(model, (x, time, index)), (by_x, by_time, None))
    named, u, v = {"x": x, "other": time, "more": index}, randn(5, 2), {"other": randn(5, 1), "x": randn(5, 3)}
    pulled = {"x": (u[:, None] @ by_x)[:, 0], "other": (u[:, None] @ by_time)[:, 0], "more": None}
    assert_close(backjac.vjp(model, named, u), pulled)
    moves = [(jacobian @ v[key][..., None])[..., 0] for jacobian, key in [(by_x, "x"), (by_time, "other")]]
    assert_close(backjac.jvp(model, named, v), sum(moves))
    assert_close(backjac.jvp(model, (x, time, index), (None, v["other"], None)), moves[1])
    with pytest.raises(TypeError, match="same places"):
        backjac.jvp(model, (x, time, index), v["x"])
    with pytest.raises(ValueError, match="at least one input"):
        backjac.jvp(model, named, {})


def test_a_model_that_takes_a_tuple_whole_still_gets_it():
    model, pair = Model(lambda layer, pair: layer(pair[0] - pair[1])), (randn(5, 3), randn(5, 3))
    expected = flat_jacobian(model, model(pair))
    for each, x in (nn.Sequential(model), pair), (model, (pair,)):  # the second has room for two arguments
        assert_close(backjac.ntk(each, x, tile_size=2), kernel(expected, expected))
        assert max(backjac.verify(each, F.mse_loss, x, randn(5, 2)).values()) < 1e-12


def test_a_batch_in_an_object_of_its_own_kind():
    model, inputs = graphs(2, 4, 3)
    expected = flat_jacobian(model, model(*inputs))
    wrapped, batch = Net(lambda m, batch: m.model(*batch.inputs), model=model), SimpleNamespace(inputs=inputs)
    assert_close(backjac.ntk(wrapped, batch), kernel(expected, expected))
    assert max(backjac.verify(wrapped, F.mse_loss, batch, randn(3, 2)).values()) < 1e-12


def test_packed_sequences():
    model = Model(lambda rnn, packed: rnn(packed)[1][0], nn.GRU(3, 4))
    packed = nn.utils.rnn.pack_sequence([randn(2, 3), randn(4, 3), randn(3, 3)], enforce_sorted=False)
    expected = flat_jacobian(model, model(packed))
    assert_close(backjac.ntk(model, packed), kernel(expected, expected))
    assert max(backjac.verify(model, F.mse_loss, packed, randn(3, 2)).values()) < 1e-12
    (full,) = rows_of(model(packed._replace(data=packed.data.requires_grad_())), [packed.data])
    assert_close(backjac.input_jacobian(model, packed).data, full.sum(0).movedim(0, 1))


def test_the_kernel_between_two_batches_of_graphs():
    (model, first), (_, second) = graphs(2, 4, 3), graphs(5, 1)
    expected = kernel(*(flat_jacobian(model, model(*inputs)) for inputs in (first, second)))
    assert_close(backjac.ntk(model, first, second), expected)
    assert_close(backjac.ntk(model, first[0], second[0], *first[1:], args2=second[1:]), expected)
    with pytest.raises(ValueError, match="x2 needs its own"):
        backjac.ntk(model, first[0], second[0], *first[1:])


def test_rows_that_affect_several_samples_are_refused():
    model, (x, edges, batch) = graphs(2, 4)
    with pytest.raises(CoupledSamplesError, match="affects several"):
        backjac.input_jacobian(model, x, torch.cat([edges, torch.tensor([[0], [5]])], 1), batch)
    with pytest.raises(BatchError, match="batch_dim"):
        backjac.input_jacobian(lambda sequences: sequences.sum(0), randn(4, 3, 2))
    with pytest.raises(UnsupportedError, match="mode="):
        backjac.input_jacobian(model, x, edges, batch, mode="forward")


@pytest.mark.parametrize("ids", [[1, 0, 1, 1, 3], [4, 3, 2, 1, 0], [0, 0, 1, 1, 1]])
def test_stated_rows_are_grouped_by_sample_and_padded(ids):
    def forward(x, ids):  # the rows of one sample depend on each other
        mixed = (ids[:, None] == ids).double() @ model(x)
        return {"other": 2 * mixed, "stated": backjac.per_sample(model(x) * mixed.sin(), ids)}

    model, x, ids = Model(lambda layer, x: layer(x)), randn(5, 3).requires_grad_(), torch.tensor(ids)
    rows, params = forward(x, ids)["stated"], list(model.parameters())
    output = nn.utils.rnn.pad_sequence([rows[ids == sample] for sample in range(ids.max() + 1)], batch_first=True)
    expected, (by_x,) = flat_jacobian(model, output), rows_of(output, [x])
    found = backjac.param_jacobian(forward, x, ids, params=params)
    assert_close(torch.cat([each.flatten(1, 2).flatten(2) for each in found.values()], 2), expected)
    assert_close(backjac.ntk(forward, x, None, ids, params=params, tile_size=2), kernel(expected, expected))
    assert_close(backjac.input_jacobian(forward, x, ids).flatten(1, 2), by_x.sum(0).movedim(0, 1))


def test_stated_pairs():
    def margins(layer, x):
        chosen, rejected = layer(x).tanh().chunk(2)
        return chosen - rejected

    model, x, y = Model(margins), randn(140, 3), randn(70, 2)
    model.register_forward_hook(lambda _, __, output: backjac.per_sample(output))
    expected = flat_jacobian(model, model(x))
    assert_close(backjac.ntk(model, x), kernel(expected, expected))
    assert max(backjac.verify(model, F.mse_loss, x[:6], y[:3]).values()) < 1e-12
    assert {handling.path for handling in backjac.explain(model, x).values()} == {"structured"}


def test_a_false_statement_is_refused():
    model = Model(lambda layer, x: layer(x) - layer(x).mean(0))
    model.register_forward_hook(lambda _, __, output: backjac.per_sample(output, [0, 0, 1]))
    for function in (backjac.input_jacobian, backjac.param_jacobian, backjac.ntk):
        with pytest.raises(CoupledSamplesError):
            function(model, randn(3, 3))


class Keywords(Mapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Writable(Keywords, MutableMapping):
    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]


@pytest.mark.parametrize("kind", [lambda x: MappingProxyType({"x": x}), Keywords, Writable])
def test_inputs_in_a_mapping_that_is_no_dict(kind):
    x = randn(3, 2)
    found = backjac.input_jacobian(lambda batch: batch["x"].sin(), given := kind(x=x))
    assert given["x"] is x
    assert_close(found["x"], x.cos().diag_embed())
