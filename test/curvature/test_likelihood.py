"""The Fisher matrix of a stated likelihood, and models that return distributions."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import errors, operators
from backjac import extensions as ext
from backjac._trees import map_tensors
from backjac.engine import marks
from test.checks import assert_batch_grad, assert_refused, assert_same, extracted, plain_mlp, randn, relative_error
from test.reference import diagonals, hessian_blocks
from test.zoo import Net


def policy(device, head):
    """An MLP with 4 outputs, then ``head(outputs, log_std)``."""
    log_std = nn.Parameter(torch.linspace(-0.5, 0.2, 4).double())
    return Net(lambda m, x: head(m.net(x), m.log_std), net=plain_mlp(device), log_std=log_std).to(device)


def exact(likelihood):
    extension = ext.DiagGGNExact()
    extension.seed = ext.ExactRoot(likelihood)
    return extension


def sampled(likelihood=None, draws=300, generator=None):
    return ext.DiagGGNMC(draws, generator, likelihood=likelihood)


def fisher(model, distribution):
    """The diagonal of the Fisher matrix of the batch, as the Hessian of the KL divergence."""
    with torch.no_grad():
        fixed = distribution()
    return diagonals(model, hessian_blocks(model, D.kl_divergence(fixed, distribution()).sum()))


def scaled(values, factor):
    return {name: factor * value for name, value in values.items()}


def near(actual, expected):
    flat = [{"all": torch.cat([value.flatten() for value in each.values()])} for each in (actual, expected)]
    return relative_error(*flat) < 0.15


LIKELIHOODS = {
    "categorical": lambda z: D.Categorical(logits=z / 2),
    "probabilities": lambda z: D.Categorical(probs=z.sigmoid()),
    "masked actions": lambda z: D.Categorical(logits=z + torch.tensor([0, 0, -torch.inf, 0]).to(z)),
    "bernoulli": lambda z: D.Bernoulli(logits=z),
    "mean and scale": lambda z: D.Normal(z[:, :2], z[:, 2:].exp()),
    "gamma": lambda z: D.Independent(D.Gamma(z[:, :2].exp() + 1, z[:, 2:].exp()), 1),
    "correlated": lambda z: D.MultivariateNormal(z[:, :2], scale_tril=z.view(-1, 2, 2).exp().tril()),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_fisher_matrix_whatever_the_loss(name, device):
    model, x, weights, likelihood = plain_mlp(device), randn(device, 4, 3), randn(device, 4), LIKELIHOODS[name]
    oracle = (lambda z: D.Categorical(logits=z[:, [0, 1, 3]])) if name == "masked actions" else likelihood
    expected = fisher(model, lambda: oracle(model(x)))
    loss = lambda: (weights * model(x).sin().sum(1)).sum()  # noqa: E731
    assert_same(extracted(model, loss, exact(likelihood)), expected)
    assert near(extracted(model, loss, sampled(likelihood)), expected)


@pytest.mark.parametrize(
    ("reduce", "factor"),
    [
        (lambda z, y: -z[:, 0].mean(), 1 / 5),
        (lambda z, y: z.square().mean(1).sum(), 1 / 4),
        (lambda z, y: 3 * z.sum(1).mean() / 2, 3 / 10),
        (lambda z, y: z.sum() / torch.tensor(7), 1 / 7),
        (lambda z, y: (3 * z).sum(), 1),
        (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2), 1 / 5),
        (lambda z, y: F.cross_entropy(z, torch.cat([y[:3], y[3:] * 0 - 100])), 1 / 3),
        (lambda z, y: F.mse_loss(z, z.detach() + 1).sqrt(), 1 / 20),
        (
            lambda z, y: (z[:, 0].mean() + 2 * z[:, 1].square().mean() - 0.01 * z.exp().mean()) * torch.tensor(8.0),
            8 / 5,
        ),
        (lambda z, y: sum(-float(n) * z[n, 0] for n in range(5)) / 5, 1 / 5),
        (lambda z, y: torch.stack([z[n, 0] * n for n in range(5)]).mean(), 1 / 5),
    ],
)
def test_it_is_scaled_by_the_sum_or_the_mean(reduce, factor, device):
    model, x, y, likelihood = (
        plain_mlp(device),
        randn(device, 5, 3),
        torch.arange(5).to(device) % 4,
        LIKELIHOODS["bernoulli"],
    )
    expected = scaled(fisher(model, lambda: likelihood(model(x))), factor)
    assert_same(extracted(model, lambda: reduce(model(x), y), exact(likelihood)), expected)


def test_an_output_that_only_the_likelihood_reads(device):
    model = Net(lambda m, x: {"mean": m.a(h := m.body(x)), "scale": m.b(h).exp(), "cache": object()})
    model.body, model.a, model.b = plain_mlp(device), plain_mlp(device, (4, 1)), plain_mlp(device, (4, 1))
    x, likelihood = randn(device, 5, 3), lambda out: D.Normal(out["mean"], out["scale"])
    expected = fisher(model, lambda: likelihood(model(x)))
    assert_refused(model, backjac.extend(model)(x)["mean"].sum(), errors.UnsupportedError, "Keep", exact(likelihood))
    out = model(x)
    assert_same(extracted(model, lambda: out["mean"].sum(), exact(likelihood)), expected)


def test_an_actor_and_a_critic(device):
    model, x = policy(device, lambda z, _: (D.Categorical(logits=z[:, :3]), z[:, 3])), randn(device, 5, 3)
    parts = [fisher(model, lambda: model(x)[0]), fisher(model, lambda: D.Normal(model(x)[1], 1.0))]
    expected = {name: parts[0][name] + parts[1][name] for name in parts[0]}

    def loss():
        actions, value = model(x)
        return (actions.entropy() * value).sum()

    likelihood = lambda out: (out[0], D.Normal(out[1], 1.0))  # noqa: E731
    assert_same(extracted(model, loss, exact(likelihood)), expected)
    assert near(extracted(model, loss, sampled(likelihood)), expected)


def test_stated_outputs(device):
    model, x, likelihood = plain_mlp(device), randn(device, 6, 3), lambda margin: D.Bernoulli(logits=margin)
    margin = lambda: torch.sub(*model(x)[:, 0].chunk(2))  # noqa: E731
    expected = fisher(model, lambda: likelihood(margin()))
    assert_same(extracted(model, lambda: backjac.per_sample(margin()).sum(), exact(likelihood)), expected)


def test_a_generator_makes_it_repeatable_and_spares_the_global_state(device):
    model, x = plain_mlp(device), randn(device, 5, 3)
    state, likelihood = torch.get_rng_state(), LIKELIHOODS["mean and scale"]
    first, second, other = (
        extracted(model, lambda: model(x).sum(), sampled(likelihood, 2, torch.Generator().manual_seed(seed)))
        for seed in (1, 1, 2)
    )
    assert_same(first, second, 0)
    assert relative_error(other, first) > 0.01 and torch.equal(state, torch.get_rng_state())


def test_large_outputs_are_kept_only_for_a_likelihood(device, monkeypatch):
    monkeypatch.setattr(marks, "_KEPT_BYTES", 10_000)
    monkeypatch.setattr(marks, "_keepers", type(marks._keepers)())
    model, x, likelihood = backjac.extend(plain_mlp(device)), randn(device, 5, 3), LIKELIHOODS["bernoulli"]
    (old, _, recent), loss = [model(x).sum() for _ in range(3)], model(x.repeat(100, 1)).sum()
    extension = exact(likelihood)
    assert_refused(model, old, errors.UnsupportedError, "before the forward pass", extension)
    assert_refused(model, loss, errors.UnsupportedError, "before the forward pass", extension)
    expected = fisher(model, lambda: likelihood(model(x)))
    assert_same(extracted(model, lambda: recent, extension), expected)
    assert_same(extracted(model, lambda: model(x.repeat(100, 1)).sum() / 100, extension), expected)


@pytest.mark.parametrize(
    ("likelihood", "error", "match"),
    [
        (lambda m: lambda z: z, TypeError, "Distribution.*Tensor"),
        (lambda m: lambda z: D.Normal(z.detach(), 1.0), ValueError, "does not depend"),
        (lambda m: lambda z: D.Normal(z, m.log_std.exp()), errors.UnsupportedError, "'log_std'"),
        (lambda m: lambda z: D.Categorical(logits=z.T), errors.CoupledSamplesError, "couples"),
    ],
)
@pytest.mark.parametrize("kind", [exact, sampled])
def test_a_likelihood_that_cannot_serve(kind, likelihood, error, match, device):
    model = backjac.extend(policy(device, lambda z, _: z))
    assert_refused(model, model(randn(device, 4, 3)).sum(), error, match, kind(likelihood(model)))


def test_other_refusals(device):
    model, x, student = backjac.extend(plain_mlp(device)), randn(device, 5, 3), lambda z: D.StudentT(3.0, z)
    assert_refused(model, model(x).sum(), errors.UnsupportedError, "KL.*sampled", exact(student))
    assert_refused(model, model(x).mul_(2).sum(), errors.ModifiedValueError, "in place", sampled(student))
    several = model(x).sum() + backjac.per_sample(model(x)).sum()
    assert_refused(model, several, errors.UnsupportedError, "one model", sampled(student))
    for wrong in D.Categorical, D.Normal(0.0, 1.0), "normal":
        with pytest.raises(TypeError, match="likelihood"):
            sampled(wrong)


def _mixture(z, s):
    return D.MixtureSameFamily(D.Categorical(logits=s), D.Normal(z, s.exp()))


SHARING = {
    "scale": lambda z, s: D.Independent(D.Normal(z, s.exp()), 1),
    "cholesky": lambda z, s: D.MultivariateNormal(z, scale_tril=s.exp().diag()),
    "covariance": lambda z, s: D.MultivariateNormal(z, s.exp().diag() + 0.1),
    "low rank": lambda z, s: D.LowRankMultivariateNormal(z, s[:, None].expand(4, 4).tril(), s.exp()),
    "affine": lambda z, s: D.TransformedDistribution(D.Normal(z, 1.0), [D.AffineTransform(s, s.exp())]),
    "mixture": _mixture,
}


@pytest.mark.parametrize("samples", [1, 4, 5])
@pytest.mark.parametrize("name", SHARING)
def test_a_distribution_with_parts_that_all_samples_share(name, samples, device):
    model, x = policy(device, SHARING[name]), randn(device, samples, 3)
    y = randn(device, *model(x).batch_shape, *model(x).event_shape)
    plain, marked = model(x).log_prob(y), backjac.extend(model)(x).log_prob(y)
    assert_same(marked, plain)
    assert_batch_grad(model, -marked.reshape(samples, -1).sum(1))


def test_a_distribution_without_a_batch_has_its_samples_on_axis_0(device):
    model, x = backjac.extend(policy(device, lambda z, _: D.Independent(D.Normal(z, 1.0), 2))), randn(device, 5, 3)
    distribution, y = model(x), randn(device, 5, 4)
    assert_batch_grad(model, distribution.base_dist.log_prob(y).sum(1), distribution.log_prob(y))
    model.fn = lambda m, x: (m.net(x), D.Categorical(logits=m.log_std))
    z, prior = model(x[:4])
    with pytest.raises(errors.UnattributableError, match="log_std.*penalty"), backjac.extract(ext.BatchGrad()):
        (z.sum() + prior.entropy()).backward()


@pytest.mark.parametrize(
    "head",
    [
        SHARING["scale"],
        SHARING["cholesky"],
        lambda z, _: D.Normal(z[:, 0], z[:, 1].exp()),
        lambda z, _: D.Laplace(z, 2),
    ],
)
def test_the_default_under_a_negative_log_likelihood(head, device):
    model, x = policy(device, head), randn(device, 5, 3)
    y, mask = 3 * model(x).sample(), torch.tensor([1, 0, 1, 1, 0]).to(x)
    if isinstance(model(x), D.Laplace):  # its KL divergence has a kink, and the Fisher matrix of this Normal
        expected = fisher(model, lambda: D.Normal(model(x[mask > 0]).loc, 2.0))
    else:
        expected = fisher(model, lambda: model(x[mask > 0]))
    loss = lambda: -(model(x).log_prob(y).reshape(5, -1).sum(1) * mask).sum() / 3  # noqa: E731
    assert near(extracted(model, loss, sampled()), scaled(expected, 1 / 3))


@pytest.mark.parametrize(
    "head",
    [
        lambda z, _: D.Beta(z[:, 0].exp() + 1, z[:, 1].exp() + 1),
        lambda z, _: D.Gumbel(z[:, 0], z[:, 1].exp()),
        lambda z, _: D.LogNormal(z[:, 0], z[:, 1].exp()),
        lambda z, _: D.Weibull(z[:, 0].exp(), z[:, 1].exp()),
        lambda z, _: D.StudentT(3.0, z[:, 0], z[:, 1].exp()),
        lambda z, _: D.MixtureSameFamily(D.Categorical(logits=z[:, :2]), D.Normal(z[:, 2:], 1.0)),
    ],
)
def test_the_default_is_found_for_composed_distributions(head, device):
    model, x = policy(device, head), randn(device, 5, 3)
    y, asked = model(x).sample(), [sampled(each, 2, torch.Generator().manual_seed(0)) for each in (None, lambda d: d)]
    assert_same(*(extracted(model, lambda: -model(x).log_prob(y).mean(), extension) for extension in asked))


@pytest.mark.parametrize(
    "family",
    [
        lambda loc, number: D.Cauchy(loc, number),
        lambda loc, number: D.StudentT(number, loc, 1.0),
        lambda loc, number: D.Gumbel(loc, number),
    ],
)
def test_a_log_likelihood_with_other_constants_keeps_its_ggn(family, device):
    model, x = policy(device, lambda z, _: (z, family(z, 1.0))), randn(device, 5, 3)
    y = model(x)[0].detach()
    loss = lambda: -family(model(x)[0], 9.0).log_prob(y).sum()  # noqa: E731
    # The gradient by the outputs is zero at y, so the Hessian is the GGN.
    assert near(extracted(model, loss, sampled(draws=100)), diagonals(model, hessian_blocks(model, loss())))


SQUASHED = [D.TanhTransform(cache_size=1), D.AffineTransform(0.0, 3.0)]
LOCATIONS = {  # each with its dtype, and its Fisher information by one entry of z
    "student": (lambda z: D.StudentT(4.0, z, 1.0), torch.bfloat16, 5 / 7),
    "gumbel": (lambda z: D.Gumbel(z, 0.5), torch.bfloat16, 4.0),
    "binomial": (lambda z: D.Binomial(8, logits=z), torch.bfloat16, 2.0),
    "squashed": (lambda z: D.TransformedDistribution(D.Normal(z, 4.0), SQUASHED), torch.float32, 1 / 16),
    "squashed, as one event": (
        lambda z: D.Independent(D.TransformedDistribution(D.Normal(z, 4.0), SQUASHED), 1),
        torch.float32,
        1 / 16,
    ),
}


@pytest.mark.parametrize("name", LOCATIONS)
def test_draws_that_would_be_rounded_or_saturate(name, device):
    family, dtype, information = LOCATIONS[name]
    model = backjac.extend(Net(lambda m, x: family(m.layer(x)), layer=nn.Linear(3, 4)).to(device, dtype))
    nn.init.zeros_(model.layer.bias)
    x = torch.zeros(64, 3, device=device, dtype=dtype)
    with backjac.extract(sampled(draws=50), dtype=torch.float32):
        (-model(x).log_prob(x.new_ones(64, 4)).sum()).backward()
    assert model.layer.bias.diag_ggn_mc.mean().item() == pytest.approx(64 * information, rel=0.06)


def test_any_other_loss_of_a_distribution_keeps_its_ggn(device):
    model, x = policy(device, lambda z, _: D.Normal(z[:, 0], z[:, 1].exp())), randn(device, 5, 3)
    expected = scaled(fisher(model, lambda: D.Normal(model(x).loc, 1.0)), 2)
    assert near(extracted(model, lambda: model(x).mean.square().sum(), sampled()), expected)


@pytest.mark.parametrize("name", SHARING)
def test_mapping_a_distribution_follows_its_batch(name, device):
    distribution = policy(device, SHARING[name])(randn(device, 4, 3))
    y, twice = (
        randn(device, *distribution.batch_shape, *distribution.event_shape),
        lambda tensor: torch.cat([tensor, tensor]),
    )
    assert_same(map_tensors(twice, distribution).log_prob(twice(y)), twice(distribution.log_prob(y)))


def test_the_ggn_of_a_categorical_policy_is_its_fisher_matrix(device):
    model, x = policy(device, lambda z, _: D.Categorical(logits=z)), randn(device, 5, 3)
    with torch.no_grad():
        old = model(x)
    expected = fisher(model, lambda: model(x))
    for divergence in (lambda new: D.kl_divergence(old, new).sum()), (lambda new: D.kl_divergence(new, old).sum()):
        assert_same(extracted(model, lambda: divergence(model(x)), ext.DiagGGNExact()), expected)  # noqa: B023
        ggn = operators.GGN(model, lambda new, _: divergence(new), (x, None))  # noqa: B023
        assert_same((ggn @ torch.eye(ggn.shape[0]).to(x)).diagonal(), ggn.flatten(list(expected.values())))
