"""Every way to the Jacobian of a residual, and the damped systems on it, against plain autograd."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import MemoryLimitError
from backjac.optim import _damped, _residual_jacobian
from backjac.optim._damped import ParameterSpace, SampleSpace
from backjac.optim._residual_jacobian import ResidualJacobian
from test import reference
from test.zoo.graphs import OpaqueCube


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


RESIDUALS = {
    "outputs": lambda net, x: net(x),
    "flattened": lambda net, x: net(x).flatten(),
    "transposed": lambda net, x: net(x).T,
    "scalar": lambda net, x: net(x).sum(),
    "coupled": lambda net, x: net(x) - net(x).mean(0),
    "batch norm": lambda net, x: F.batch_norm(net(x), None, None, training=True),
    "differences": lambda net, x: net(x).diff(dim=0),
    "pde": lambda net, x: torch.cat([derivative(derivative(net(x), x)[:, 0], x)[:, 0], net(x[:3] + 1)[:, 1]]),
    "penalty": lambda net, x: torch.cat([net(x).flatten(), net[0].weight.flatten()]),
    "unused layer": lambda net, x: net[0](x)[:, :2],
    "no forward derivative": lambda net, x: OpaqueCube.apply(net(x) - net(x).mean(0)),
    "distances": lambda net, x: torch.cdist(net(x), net[0].weight)[:, :2],
    "no rule": lambda net, x: F.prelu(net[0](x), net[0].bias)[:, :3],
}


def problem(name, samples, device, width=6):
    net = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2)).to(device, torch.float64)
    x = torch.randn(samples, 2, dtype=torch.float64).to(device).requires_grad_()
    residual, parameters = RESIDUALS[name](net, x), list(net.parameters())
    return residual, parameters, reference.jacobian(residual, parameters)


@pytest.mark.parametrize("samples", [4, 22])
@pytest.mark.parametrize("name", RESIDUALS)
def test_jacobian_kernel_and_product(name, samples, device):
    residual, parameters, expected = problem(name, samples, device)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        jacobian = ResidualJacobian(residual, parameters)
        torch.testing.assert_close(jacobian.vjp(expected[:, -1]), expected[:, -1] @ expected)
        kernels = dict(jacobian.kernels())
        for index, part in enumerate(expected.split(jacobian.sizes, 1)):
            torch.testing.assert_close(kernels[index], part @ part.T)
        torch.testing.assert_close(jacobian.dense(), expected)
        torch.testing.assert_close(jacobian.vjp(expected[:, 0]), expected[:, 0] @ expected)


@pytest.mark.parametrize("name", ["outputs", "pde"])
def test_independent_samples_need_no_sweep_for_each_row(name, device):
    residual, parameters, expected = problem(name, 22, device)
    with torch.no_grad(), mock.patch.object(ResidualJacobian, "_from_sweeps", side_effect=AssertionError):
        torch.testing.assert_close(ResidualJacobian(residual, parameters).dense(), expected)


@pytest.mark.parametrize(("name", "samples"), [("outputs", 22), ("coupled", 22), ("coupled", 4)])
def test_chunks(name, samples, device):
    residual, parameters, expected = problem(name, samples, device)
    with (
        torch.no_grad(),
        mock.patch.object(_residual_jacobian, "columns_per_chunk", return_value=5),
        mock.patch.object(_residual_jacobian.SampleJacobian, "chunk_size", 1),
    ):
        torch.testing.assert_close(ResidualJacobian(residual, parameters).dense(), expected)


@pytest.mark.parametrize("damping", [1.0, 1e-6, 1e-15])
@pytest.mark.parametrize(("space", "samples"), [(ParameterSpace, 40), (SampleSpace, 12)])
def test_damped_systems(space, samples, damping, device):
    residual, parameters, matrix = problem("outputs", samples, device)
    with torch.no_grad():
        system = space(ResidualJacobian(residual, parameters), lambda index, norms: torch.full_like(norms, index + 1))
        step, image = system.solver(damping)(residual.flatten())
    scaled = matrix * torch.cat([torch.full_like(p, i + 1).flatten() for i, p in enumerate(parameters)])
    stacked = torch.cat([scaled, damping**0.5 * torch.eye(len(step)).to(scaled)])
    expected = -torch.linalg.lstsq(stacked, F.pad(residual.detach().flatten(), (0, len(step)))[:, None])[0][:, 0]
    assert (step - expected).norm() < 1e-6 * expected.norm()
    torch.testing.assert_close(image, scaled @ expected, rtol=0, atol=1e-6)


def test_sample_space_forms_no_large_jacobian(device):
    residual, parameters, matrix = problem("outputs", 12, device, width=20)
    with (
        torch.no_grad(),
        mock.patch.object(ResidualJacobian, "dense", side_effect=AssertionError),
        mock.patch.object(_damped, "_LARGEST_SVD", 100),
    ):
        system = SampleSpace(ResidualJacobian(residual, parameters), lambda _, norms: torch.ones_like(norms))
        torch.testing.assert_close(system.gram, matrix @ matrix.T)
        system.gram.zero_()
        assert system.solver(0.0) is None


def test_memory_limit(device):
    residual, parameters, _ = problem("outputs", 22, device)
    backjac.set_memory_limit(1000)
    try:
        with pytest.raises(MemoryLimitError, match="44 x 32 Jacobian"):
            ResidualJacobian(residual, parameters).dense()
    finally:
        backjac.set_memory_limit(None)
