"""Gloo processes with uneven shards, against one process on the joined batch.

Each function ``on_ranks`` runs in two processes. They are started once for all of them.
"""

import copy
import functools
import traceback
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import backjac
from backjac import extensions
from backjac.distributed import all_reduce
from backjac.errors import BatchError, NondeterminismError, UnsupportedError
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import processes, reference
from test.operators import dense
from test.optim import fsdp as optimizers
from test.training import fsdp, fsdp_curvature
from test.zoo import CASES, Net

CHECKS = {f"fsdp_{check.__name__}": check for check in (*fsdp.CHECKS, *fsdp_curvature.ON_TWO, *optimizers.ON_TWO)}


def on_ranks(check):
    CHECKS[check.__name__] = check
    return check


def shard(case, rank):
    rows = slice(2, None) if rank else slice(2)
    return replace(case, model=copy.deepcopy(case.model), x=case.x[rows], y=case.y[rows])


def backward(model, case, *asked, **options):
    with backjac.extract(*asked, **options):
        case.loss(model(case.x), case.y).backward()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-13)


def routed():
    """The second expert sees only samples of rank 1."""
    case = dense.small("cpu")
    case.x[:, 0] = case.x.new_tensor([1, 1, -1, 1, -1, -1, 1])

    def forward(m, x):
        output, chosen = m.first(x), (x[:, 0] < 0).nonzero()[:, 0]
        return output.index_add(0, chosen, m.second(x[chosen])) if len(chosen) else output

    return replace(case, model=Net(forward, first=case.model, second=nn.Linear(3, 4).double()))


@on_ranks
def sums_variance_and_factors(rank):
    names = ["loss/ce_sum", "loss/mse_mean", "loss/ce_weights_smoothing_padded"]
    for case in [*(CASES[name]() for name in names), routed()]:
        own, shares = shard(case, rank), reference.batch_grad(case)
        expected = {
            "variance": {name: g.var(0, correction=0) for name, g in shares.items()},
            "sum_grad_squared": {name: g.square().sum(0) for name, g in shares.items()},
            "diag_ggn_exact": reference.diag_ggn(case),
            "diag_h": reference.diag_hessian(case),
        }
        local, options = reference.batch_grad(own), {"reduction": case.loss.reduction}
        backward(backjac.extend(case.model), case, extensions.KFLR())
        model = DistributedDataParallel(backjac.extend(own.model), find_unused_parameters=True)
        asked = "Variance", "SumGradSquared", "DiagGGNExact", "DiagHessian", "KFLR", "BatchGrad"
        backward(model, own, *(getattr(extensions, name)() for name in asked))
        all_reduce(model, **options)
        for name, parameter in own.model.named_parameters():
            for attribute, values in expected.items():
                same(getattr(parameter, attribute), values[name])
            same(parameter.kflr, case.model.get_parameter(name).kflr)
            same(parameter.grad_batch, local[name])


@on_ranks
def the_sink_of_ddp_is_never_called_and_a_none_output_shifts_nothing(rank):
    for option in ("find_unused_parameters", "static_graph"):
        own = shard(dense.small("cpu"), rank)
        expected = {"grad_batch": reference.batch_grad(own), "diag_h": reference.diag_hessian(own)}
        inner = Net(lambda m, x: {"loss": None, "mask": x > 0, "logits": m.body(x)}, body=own.model)
        model = backjac.extend(DistributedDataParallel(inner, **{option: True}))
        with backjac.extract(extensions.BatchGrad(), extensions.DiagHessian()):
            own.loss(model(own.x)["logits"], own.y).backward()
        for attribute, values in expected.items():
            same({name: getattr(own.model.get_parameter(name), attribute) for name in values}, values)


@on_ranks
def grad_is_that_of_ddp(rank):
    for case, unused in ((dense.small("cpu"), False), (routed(), True)):
        for view in (False, True):
            plain, own = shard(case, rank), shard(case, rank)
            options = {"find_unused_parameters": unused, "gradient_as_bucket_view": view}
            usual = DistributedDataParallel(plain.model, **options)
            model = backjac.extend(DistributedDataParallel(own.model, **options))
            first, second = (replace(own, x=own.x[rows], y=own.y[rows]) for rows in (slice(1), slice(1, None)))
            for _ in range(2):  # DDP rebuilds its buckets after the first step
                usual.zero_grad()
                model.zero_grad()
                with usual.no_sync(), model.no_sync():
                    first.loss(usual(first.x), first.y).backward()
                    backward(model, first, extensions.Variance(), accumulate=True)
                second.loss(usual(second.x), second.y).backward()
                backward(model, second, extensions.Variance(), accumulate=True)
                all_reduce(model, reduction="mean")
                same([p.grad for p in model.parameters()], [p.grad for p in usual.parameters()])


@on_ranks
def micro_batches_and_clipping(rank):
    case = CASES["loss/ce_sum"]()
    own, shares = shard(case, rank), reference.batch_grad(case)
    factors = (0.5 / torch.cat([g.flatten(1) for g in shares.values()], 1).norm(dim=1)).clamp(max=1)
    asked = extensions.Variance(), extensions.ClippedGradSum(0.5)
    for x, y in dense.batches(own):
        backward(backjac.extend(own.model), replace(own, x=x, y=y), *asked, accumulate=True)
    with pytest.raises(UnsupportedError, match="ClippedGradSum cannot be rescaled"):
        all_reduce(own.model, reduction="mean")
    all_reduce(own.model, reduction="sum")
    for name, parameter in own.model.named_parameters():
        same(parameter.variance, shares[name].var(0, correction=0))
        same(parameter.clipped_grad_sum, torch.tensordot(factors, shares[name], 1))


@on_ranks
def ranks_that_disagree_raise_together(rank):
    case = dense.small("cpu")
    backward(backjac.extend(case.model), case, extensions.Variance() if rank else extensions.SumGradSquared())
    with pytest.raises(BatchError, match="different results"):
        all_reduce(case.model, reduction="mean")
    operator = dense.build(GGN, case, group=dist.group.WORLD)
    with pytest.raises(ValueError, match="different vectors"):
        operator @ torch.full((44,), rank + 1.0)
    case.model.append(nn.Dropout(0.5 * rank))
    with pytest.raises(NondeterminismError):
        dense.build(GGN, case, group=dist.group.WORLD)


@on_ranks
def operators_sum_over_shards(rank):
    for case in (CASES["loss/ce_class_weights"](), CASES["loss/mse_sum"](), routed()):
        own = shard(case, rank)
        own.model = DistributedDataParallel(own.model)
        data = dense.batches(own)  # one batch on rank 0, several on rank 1
        for kind, matrix in (
            (GGN, reference.ggn_matrix(case)),
            (Hessian, reference.hessian_matrix(case)),
            (Fisher, reference.fisher_matrix(case)),
        ):
            operator = dense.build(kind, own, data)
            dense.close(dense.matrix(operator), matrix)
            dense.close(operator.diagonal(), matrix.diagonal())
        for kind, options in ((Diagonal, {}), (Kronecker, {"kind": "ggn"})):
            dense.close(*(dense.matrix(dense.build(kind, c, d, **options)) for c, d in ((own, data), (case, None))))


@on_ranks
def means_over_labels_and_masks(rank):
    case = dense.small("cpu")
    case.y[3:6] = -100

    def masked(output, y):
        return (output[:, 0].square() * (y >= 0)).sum() / (y >= 0).sum()

    def in_python(output, y):
        return (output[:, 0].square() * (y >= 0)).sum() / int((y >= 0).sum())

    def by_a_variance(output, y):
        return output.square().mean(0).sum() / output.new_tensor(3.0)

    for loss in nn.CrossEntropyLoss(), masked, in_python, by_a_variance:
        case.loss = loss
        own = shard(case, rank)
        backward(backjac.extend(own.model), own, extensions.DiagGGNExact())
        all_reduce(own.model, reduction="mean", denominator=(own.y >= 0).sum() if case.loss is in_python else None)
        same({name: p.diag_ggn_exact for name, p in own.model.named_parameters()}, reference.diag_ggn(case))


@on_ranks
def samples_that_a_sampler_repeats_count_once(rank):
    for samples, size, shuffle, drop_last in (7, 3, True, False), (7, 2, False, True), (1, 2, False, False):
        case = dense.small("cpu", samples=samples)
        dataset = TensorDataset(case.x, case.y)
        data = DataLoader(dataset, size, sampler=DistributedSampler(dataset, shuffle=shuffle), drop_last=drop_last)
        operator = dense.build(GGN, case, data, group=dist.group.WORLD)
        for epoch in range(3):
            data.sampler.set_epoch(epoch)
            dense.close(dense.matrix(operator), reference.ggn_matrix(case))


@on_ranks
def iterations_and_empty_shards(rank):
    case = dense.small("cpu", hidden=9)
    matrix, vector, group = reference.ggn_matrix(case), torch.randn(76).double(), dist.group.WORLD
    operator = dense.build(GGN, shard(case, rank), group=group)
    dense.close(operator.solve(vector, 0.1), torch.linalg.solve(matrix + 0.1 * torch.eye(76).double(), vector), 1e-8)
    dense.close(operator.eigenpairs(2)[0], torch.linalg.eigvalsh(matrix).flip(0)[:2])
    alone, seeded = dense.build(GGN, case), torch.Generator().manual_seed  # the first rank's draws count
    for draw in (
        lambda op, generator: op.trace(3, generator),
        lambda op, generator: op.spectral_density(3, 2, generator)[0],
        lambda op, generator: op.sample(1, 0.1, generator),
        lambda op, _: op.predictive_variance(case.model, case.x[:1], 0.1),
    ):
        dense.close(draw(operator, seeded(rank)), draw(alone, seeded(0)), 1e-8)
    data = dense.batches(case, 4) if rank else []
    dense.close(dense.build(GGN, case, data, group=group) @ vector, matrix @ vector)
    dense.close(dense.build(Kronecker, case, data, kind="ggn", ekfac=True, group=group).trace(), matrix.trace())


@on_ranks
def sharded_parameters_are_refused(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    case = dense.small("cpu")
    fully_shard(backjac.extend(case.model), mesh=init_device_mesh("cpu", (2,)))
    for use in (
        lambda: backjac.param_jacobian(case.model, case.x),
        lambda: backjac.ntk(lambda x: case.model(x), case.x, params=case.model.parameters()),
        lambda: all_reduce(case.model, reduction="mean"),
        lambda: backward(case.model, case, extensions.BatchGrad()),
    ):
        with pytest.raises(UnsupportedError, match="sharded"):
            use()


ON_RANKS = {2: CHECKS, 3: {check.__name__: check for check in (*fsdp_curvature.ON_THREE, *optimizers.ON_THREE)}}


def run_checks(size, rank, folder):
    for name, check in ON_RANKS[size].items():
        processes.join(rank, folder, name, size)  # a group for each, so that one failure leaves the others in step
        torch.manual_seed(0)
        try:
            check(rank)
            dist.barrier()
            outcome = "passed"
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 (the parent reports it)
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
        dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this build of PyTorch has no torch.distributed")
@pytest.mark.parametrize("size", ON_RANKS)
def test_processes(size, tmp_path):
    processes.spawn(functools.partial(run_checks, size), tmp_path, size)
    outcomes = {file.name: file.read_text() for file in tmp_path.glob("*.[0-9]")}
    assert len(outcomes) == size * len(ON_RANKS[size])
    failures = "\n".join(f"{name}: {outcome}" for name, outcome in sorted(outcomes.items()) if outcome != "passed")
    assert not failures, failures


def test_one_process_keeps_its_values(device):
    case = dense.small(device)
    asked = extensions.Variance(), extensions.DiagGGNMC(), extensions.KFAC()
    backward(backjac.extend(case.model), case, *asked)
    weight = case.model[0].weight
    before = copy.deepcopy([weight.variance, weight.diag_ggn_mc, weight.kfac])
    all_reduce(case.model, reduction="mean")
    same([weight.variance, weight.diag_ggn_mc, weight.kfac], before)
    with pytest.raises(BatchError, match="once"):
        all_reduce(case.model, reduction="mean")
    with pytest.raises(UnsupportedError, match="reduced across ranks"):
        backward(case.model, case, *asked, accumulate=True)


@pytest.mark.parametrize(
    ("extension", "options", "error"),
    [
        (extensions.Variance, {"reduction": "none"}, ValueError),
        (extensions.Variance, {"reduction": "sum", "denominator": 3}, ValueError),
        (extensions.Variance, {"reduction": "mean", "denominator": 0}, ValueError),
        (extensions.BatchGrad, {"reduction": "mean"}, BatchError),
        (extensions.KFRA, {"reduction": "mean"}, UnsupportedError),
    ],
)
def test_misuse(extension, options, error, device):
    case = dense.small(device)
    backward(backjac.extend(case.model), case, extension())
    with pytest.raises(error):
        all_reduce(case.model, **options)
