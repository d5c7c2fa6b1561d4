"""The forms of the data, their order, chunks of queries, and shards over ranks."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import backjac
from backjac import errors, operators
from test import processes
from test.attribution.dense import assert_close, batched, classifier, gradients, inverse
from test.zoo import Net

LOSS = F.cross_entropy


class Stream:
    """Makes its batches afresh, and notes the passes that end and the most batches that are alive at once."""

    def __init__(self, x, y, order=torch.arange):
        self.x, self.y, self.order, self.passes, self.most, self.alive = x, y, order, 0, 0, []

    def __iter__(self):
        for rows in self.order(len(self.x)).split(1 if self.order is torch.arange else 7):
            x = self.x[rows]
            self.alive = [weakref.ref(x), *(each for each in self.alive if each() is not None)]
            self.most = max(self.most, len(self.alive))
            yield x, self.y[rows]
        self.passes += 1


@pytest.fixture
def _room_for_three_queries():
    backjac.set_memory_limit(3 * 3 * 53 * 8)
    yield
    backjac.set_memory_limit(None)


def test_forms_of_data(capsys):
    model, x, y = classifier()
    grads, state = gradients(model, LOSS, x, y), torch.get_rng_state()
    loader = DataLoader(TensorDataset(x, y), 3)
    assert_close(backjac.influence(model, LOSS, loader, loader, progress=True), grads @ grads.T)
    assert "Scoring" in capsys.readouterr().err
    assert torch.equal(state, torch.get_rng_state())
    two = Net(None, model=model)
    two.forward = lambda left, right: model(torch.cat([left, right], 1))
    train, queries = (x.split(2, 1), y), ({"left": x[:, :2], "right": x[:, 2:]}, y)
    with torch.no_grad():
        assert_close(backjac.influence(two, LOSS, train, queries), grads @ grads.T)


@pytest.mark.parametrize("form", [lambda stream: stream, iter])
def test_training_data_streams(form):
    model, x, y = classifier()
    stream, grads = Stream(x, y), gradients(model, LOSS, x, y)
    assert_close(backjac.influence(model, LOSS, form(stream), (x, y)), grads @ grads.T)
    assert_close(backjac.self_influence(model, LOSS, form(stream)), grads.square().sum(1))
    assert stream.passes == 2 and stream.most <= 2


@pytest.mark.usefixtures("_room_for_three_queries")
@pytest.mark.parametrize(("form", "passes"), [(lambda stream: stream, 3), (iter, 1)])
def test_queries_are_chunked_to_fit(form, passes):
    model, x, y = classifier()
    stream, grads = Stream(x, y), gradients(model, LOSS, x, y)
    assert_close(backjac.influence(model, LOSS, form(stream), iter(batched(x, y, 5))), grads @ grads.T)
    assert stream.passes == passes


@pytest.mark.usefixtures("_room_for_three_queries")
def test_data_that_shrink_between_two_chunks_are_refused():
    model, x, y = classifier()
    stream = Stream(x, y)
    stream.order = lambda count: torch.arange(count - stream.passes)
    with pytest.raises(errors.BatchError, match=r"another number of samples.*list\(train\)"):
        backjac.influence(model, LOSS, stream, (x, y), check_deterministic=False)


SHUFFLED = {
    "flag": lambda set: DataLoader(set, 7, shuffle=True),
    "iterator": lambda set: iter(DataLoader(set, 7, shuffle=True)),
    "batch sampler": lambda set: DataLoader(set, batch_sampler=data.BatchSampler(data.RandomSampler(set), 2, False)),
    "weighted": lambda set: DataLoader(set, 2, sampler=data.WeightedRandomSampler([1.0] * 7, 7)),
    "distributed": lambda set: DataLoader(set, 2, sampler=DistributedSampler(set, 1, 0)),
    "iterable": lambda set: Stream(*set.tensors, order=torch.randperm),
}


@pytest.mark.parametrize("name", SHUFFLED)
def test_data_that_shuffle_are_refused(name):
    model, x, y = classifier()
    loader = SHUFFLED[name](TensorDataset(x, y))
    with pytest.raises(errors.NondeterminismError, match=r"train.*shuffle"):
        backjac.self_influence(model, LOSS, loader)
    with pytest.raises(errors.NondeterminismError, match=r"train.*shuffle"):
        backjac.influence(model, LOSS, loader, (x, y))
    with pytest.raises(errors.NondeterminismError, match=r"queries.*shuffle"):
        backjac.influence(model, LOSS, (x, y), loader)


def without_the_last(rank):
    return lambda rows: data.default_collate(rows if rank else rows[:-1])


def score_on_two_ranks(rank, folder):
    processes.join(rank, folder)
    torch.manual_seed(0)
    model, x, y = classifier()
    grads, queries, dataset = gradients(model, LOSS, x, y), (x[:2], y[:2]), TensorDataset(x, y)
    expected = grads @ inverse(operators.GGN(model, LOSS, (x, y)), 30.0) @ grads.T  # few iterations
    ddp, shard = DistributedDataParallel(model), batched(x, y, 2)[slice(1, None) if rank else slice(1)]
    options = {"curvature": operators.GGN(ddp, LOSS, shard), "damping": 30.0}
    assert_close(backjac.influence(ddp, LOSS, shard, queries, **options), expected[:2])
    uneven = batched(x[1:3], y[1:3], 1) if rank else (x[:1], y[:1])
    assert_close(backjac.self_influence(ddp, LOSS, uneven, **options), expected.diagonal()[:3])

    interleaved = DataLoader(dataset, 3, sampler=DistributedSampler(dataset, shuffle=False))  # it repeats one sample
    assert_close(backjac.influence(ddp, LOSS, interleaved, queries), grads[:2] @ grads.T)
    best, positions = backjac.influence(ddp, LOSS, interleaved, queries, top=7, cosine=True)
    cosines = F.normalize(grads[:2]) @ F.normalize(grads).T
    assert_close(best, cosines.topk(7).values)
    assert torch.equal(positions, cosines.topk(7).indices)
    found = backjac.self_influence(model, LOSS, [] if rank else (x, y), group=dist.group.WORLD)
    assert_close(found, grads.square().sum(1))

    cut = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False), collate_fn=without_the_last(rank))
    with pytest.raises(errors.BatchError, match=r"not how their DistributedSampler.*list\(train\)"):
        backjac.self_influence(ddp, LOSS, cut)
    assert len(backjac.self_influence(ddp, LOSS, list(cut))) == 6
    with pytest.raises(ValueError, match="different queries"):
        backjac.influence(ddp, LOSS, shard, shard)
    with pytest.raises(errors.BatchError, match="empty"):
        backjac.self_influence(ddp, nn.CrossEntropyLoss(reduction="sum"), (x[:rank], y[:rank]))


def test_shards_over_ranks(tmp_path):
    processes.spawn(score_on_two_ranks, tmp_path)
