"""BackjacGGN inside the real laplace-torch: against dense algebra, and against its default backend."""

import copy
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from laplace import Laplace
from laplace.likelihoods import CategoricalLikelihood, HeteroscedasticGaussianLikelihood
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from backjac.integrations.laplace import BackjacGGN
from backjac.operators import Kronecker
from test import reference
from test.operators import dense
from test.zoo import CASES, Case


def loader(x, y, size=4):
    return DataLoader(TensorDataset(x, y), batch_size=size)


def fitted(model, likelihood, data, structure, weights="all", **options):
    laplace = Laplace(copy.deepcopy(model), likelihood, weights, structure, **options)
    laplace.fit(data)
    return laplace


def curvature(laplace):
    return laplace.H_facs.to_matrix() if hasattr(laplace, "H_facs") else laplace.H


def problem(likelihood, device):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 3))
    y = torch.randn(7, 3).double() if likelihood == "regression" else torch.randint(3, (7,))
    loss = nn.MSELoss(reduction="sum") if likelihood == "regression" else nn.CrossEntropyLoss(reduction="sum")
    return Case(model.double(), torch.randn(7, 2, 3, 3).double(), y, loss).to(device)


@pytest.mark.parametrize("weights", ["all", "last_layer"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_it_agrees_with_the_default_backend(structure, likelihood, weights, device):
    case = problem(likelihood, device)
    arguments = case.model, likelihood, loader(case.x, case.y), structure, weights
    ours, default = fitted(*arguments, backend=BackjacGGN), fitted(*arguments)
    torch.testing.assert_close(curvature(ours), curvature(default))
    torch.testing.assert_close(ours.log_marginal_likelihood(), default.log_marginal_likelihood())
    torch.testing.assert_close(ours(case.x), default(case.x))
    if structure != "kron":
        exact = reference.ggn_matrix(case)[-ours.n_params :, -ours.n_params :] / (
            2 if likelihood == "regression" else 1
        )
        dense.close(curvature(ours), exact.diagonal() if structure == "diag" else exact)


def test_a_subnetwork_and_gradients_of_predictions(device):
    case, indices = problem("regression", device), torch.tensor([0, 5, 30, 93], device=device)
    data = loader(case.x, case.y)
    part = fitted(case.model, "regression", data, "diag", "subnetwork", subnetwork_indices=indices, backend=BackjacGGN)
    dense.close(part.H, reference.ggn_matrix(case).diagonal()[indices] / 2)
    slopes = []
    for options in {"backend": BackjacGGN}, {}:
        x = case.x.clone().requires_grad_()
        mean, variance = fitted(case.model, "regression", data, "diag", enable_backprop=True, **options)(x)
        slopes.append(torch.autograd.grad(mean.sum() + variance.sum(), x))
    torch.testing.assert_close(*slopes)


class MeanAndVariance(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(2, 3), nn.Linear(3, 4)

    def forward(self, x):
        mean, raw = self.head(self.body(x).tanh()).chunk(2, -1)
        return mean, F.softplus(raw)


@pytest.mark.parametrize("structure", ["diag", "kron"])
@pytest.mark.parametrize("name", ["heteroscedastic", "bernoulli", "ignored tokens"])
def test_other_likelihoods(name, structure, device):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)), torch.randn(7, 2)
    if name == "heteroscedastic":
        model, likelihood, y = MeanAndVariance(), HeteroscedasticGaussianLikelihood(), torch.randn(7, 2).double()
    elif name == "bernoulli":
        likelihood, y = name, torch.randint(2, (7, 4)).double()
    else:
        likelihood, x, y = CategoricalLikelihood(), torch.randn(7, 5, 2), torch.randint(4, (7, 5))
        y[::2, 3:] = -100
    arguments = model.double().to(device), likelihood, loader(x.double(), y), structure
    torch.testing.assert_close(curvature(fitted(*arguments, backend=BackjacGGN)), curvature(fitted(*arguments)))


def test_drawn_labels_differ_between_batches(device):
    case = dense.small(device, samples=1)
    data = loader(case.x.expand(150, -1), case.y.expand(150), size=1)
    options = {"backend": BackjacGGN, "backend_kwargs": {"stochastic": True}}
    found, exact = (
        fitted(case.model, "classification", data, "diag", **options).H / 150,
        reference.ggn_matrix(case).diagonal(),
    )
    assert (found - exact).norm() < 0.25 * exact.norm()


class FromDict(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, batch):
        return self.core(batch["input_ids"], attention_mask=batch["attention_mask"]).logits


@pytest.mark.parametrize("structure", ["diag", "kron"])
def test_a_transformer(structure, device):
    case = CASES["hf/bert"]().to(device)
    case.loss, model = nn.CrossEntropyLoss(reduction="sum"), FromDict(case.model.core)
    rows = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": y} for x, y in zip(case.x, case.y)]
    data = DataLoader(rows, batch_size=2)
    laplace = fitted(model, "classification", data, structure, backend=BackjacGGN)
    if structure == "diag":
        dense.close(laplace.H, reference.ggn_matrix(case).diagonal())
    else:
        found, expected = laplace.H_facs.kfacs, dense.build(Kronecker, case, kind="ggn").factors
        for factors, (name, whole) in zip(found, expected.items(), strict=True):
            if "position" not in name and "token_type" not in name:
                whole = [factor.diag() if factor.dim() == 1 else factor for factor in whole]
                torch.testing.assert_close(
                    *(torch.kron(f[0].contiguous(), f[-1].contiguous()) for f in (factors, whole))
                )
    batch = next(iter(data))
    jacobian = reference.ggn_parts(case)[0].view(len(case.x), -1, laplace.n_params)[:2]
    variances = (
        jacobian @ laplace.functional_covariance(torch.eye(laplace.n_params).to(jacobian)[None]) * jacobian
    ).sum(2)
    dense.close(laplace(batch), (model(batch).detach() / (1 + torch.pi / 8 * variances).sqrt()).softmax(1))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(2, 3)), nn.Linear(6, 4)

    def forward(self, x):
        return self.head((x * self.table).tanh().flatten(1))


def test_a_matrix_without_factors_keeps_its_partial_traces(device):
    x, y = torch.randn(5, 2, 3).double(), torch.randint(4, (5,))
    case = Case(Positions().double(), x, y, nn.CrossEntropyLoss(reduction="sum")).to(device)
    found = curvature(fitted(case.model, "classification", loader(x, y, 5), "kron", backend=BackjacGGN))
    for traced in "ijkj->ik", "ijik->jk":
        dense.close(
            *(torch.einsum(traced, each[:6, :6].view(2, 3, 2, 3)) for each in (found, reference.ggn_matrix(case)))
        )


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "laplace", None)
    monkeypatch.delitem(sys.modules, "backjac.integrations.laplace")
    with pytest.raises(ModuleNotFoundError, match=r"\[laplace\]"):
        importlib.import_module("backjac.integrations.laplace")
