"""Two gloo processes on loopback, against one process on the joined batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from backjac.errors import UnsupportedError
from backjac.optim import KFAC, DiagonalNewton, LevenbergMarquardt
from test import processes
from test.optim.training import batch, flat, mlp, train

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")

EXACT = {"fisher": "exact"}
JOINABLE = {
    "even": {"shards": [6, 6], **EXACT},
    "uneven": EXACT,
    "ekfac": {"ekfac": True, **EXACT},
    "closure": {"closure": True, **EXACT},
    "inside of the wrapper": {"inside": True, **EXACT},
    "no_sync": {"accumulate": True, **EXACT},
    "a layer that one rank skips": {"routed": True, **EXACT},
}
SAMPLED = {"kfac": {}, "diagonal": {"make": DiagonalNewton}}


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = mlp(), nn.Linear(4, 3).double()

    def forward(self, x, chosen):
        out = self.main(x)
        return out.index_add(0, chosen.nonzero()[:, 0], self.extra(x[chosen])) if chosen.any() else out


def run(rank=None, make=KFAC, shards=(3, 9), closure=False, inside=False, accumulate=False, routed=False, **options):
    model = Routed() if routed else mlp()
    wrapped = model if rank is None else DistributedDataParallel(model, find_unused_parameters=routed)
    optimizer = make(model if inside else wrapped, **options)
    rows = torch.arange(12) if rank is None else torch.arange(12).split(shards)[rank]
    for step in range(4):

        def loss(rows=rows, step=step):
            x, y = (part[rows] for part in batch(seed=step))
            out = wrapped(x, rows >= 6) if routed else wrapped(x)
            return F.cross_entropy(out, y, reduction="sum") * (1 if rank is None else 2) / 12

        if closure:
            optimizer.step(loss)
            continue
        optimizer.zero_grad()
        if accumulate and rank is not None:
            with wrapped.no_sync():
                loss(rows[:2]).backward()
            loss(rows[2:]).backward()
        else:
            loss().backward()
        optimizer.step()
    optimizer.close()
    return flat(model)


def resumes_from_the_first_rank(rank, broadcast):
    model, twin = DistributedDataParallel(mlp()), DistributedDataParallel(mlp())
    optimizer, resumed = KFAC(model, seed=rank), KFAC(twin)
    train(model, optimizer, [rank])
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states = [get_optimizer_state_dict(model, optimizer) if broadcast else optimizer.state_dict()]
    twin.load_state_dict(model.state_dict())
    if broadcast:
        set_optimizer_state_dict(twin, resumed, {} if rank else states[0], options=options)
    else:
        dist.broadcast_object_list(states)
        resumed.load_state_dict(states[0])
    return torch.equal(train(model, optimizer, [2 + rank]), train(twin, resumed, [2 + rank]))


def least_squares(model, seed=0):
    optimizer, (x, _) = LevenbergMarquardt(model.parameters()), batch(seed=seed)
    for _ in range(2):
        optimizer.step(lambda: model(x) - x[:, :3])
    return flat(model)


def refusal(function, *arguments):
    with pytest.raises(UnsupportedError) as error:
        function(*arguments)
    return str(error.value)


def worker(rank, folder):
    early = mlp()
    too_early = KFAC(early)
    processes.join(rank, folder)
    results = {name: run(rank, **options) for name, options in {**JOINABLE, **SAMPLED}.items()}
    with mock.patch("torch.linalg.cholesky_ex", wraps=torch.linalg.cholesky_ex) as cholesky:
        run(rank)
    results["decomposed"] = sorted(len(call.args[0]) for call in cholesky.call_args_list)
    results["resumed"] = [resumes_from_the_first_rank(rank, broadcast) for broadcast in (False, True)]
    results["built early"] = refusal(train, DistributedDataParallel(early), too_early, [rank])
    results["least squares"] = least_squares(DistributedDataParallel(mlp()))
    results["least squares on shards"] = refusal(least_squares, DistributedDataParallel(mlp()), rank)
    sharded = fully_shard(mlp(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    results["sharded least squares"] = refusal(least_squares, sharded)
    torch.save(results, folder / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes.spawn(worker, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_ranks(ranks):
    """One test, since each process that ran a part of it would start the two ranks anew."""
    first, second = ranks
    for name, options in {**JOINABLE, **SAMPLED}.items():
        assert torch.equal(first[name], second[name]), name
        if name in JOINABLE:
            torch.testing.assert_close(first[name], run(**options), msg=lambda text, name=name: f"{name}: {text}")
    assert (first["decomposed"], second["decomposed"]) == ([7] * 4, [3] * 4 + [5] * 4 + [6] * 4)
    for results in ranks:
        assert results["resumed"] == [True, True]
        assert "before init_process_group" in results["built early"]
        assert "different residuals" in results["least squares on shards"]
        assert "sharded" in results["sharded least squares"]
        assert torch.equal(results["least squares"], least_squares(mlp()))
