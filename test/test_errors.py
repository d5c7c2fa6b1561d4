"""An error names the place and the cause, and each remedy that it gives works. `conftest.py` checks its length.

A program here takes the name of a remedy, or None to run as it was first written, and checks its own result.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.distributions import Normal

import backjac
from backjac import GradientIndex, errors, extend, extract, influence, penalty, per_sample, self_influence
from backjac import extensions as ext
from backjac.operators import GGN, Diagonal, Hessian, Kronecker
from backjac.optim import KFAC
from backjac.privacy import PrivateTraining
from test import reference
from test.checks import assert_batch_grad, assert_same, extracted, plain_mlp
from test.operators.dense import matrix
from test.privacy.common import assert_right, classify, points, private
from test.zoo import Net

PROGRAMS = []


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def refused(error, message, *remedies):
    return lambda program: PROGRAMS.append(pytest.param(program, error, message, remedies, id=program.__name__))


def mlp():
    return plain_mlp("cpu", (3, 4, 2))


def data():
    return randn(5, 3), randn(5, 2)


def squares(output):
    return output.square().flatten(1).sum(1)


def assert_ggn_diagonal(model, output, loss, scalar=None):
    expected = reference.ggn(output, loss, model).diagonal()
    found = extracted(model, scalar or (lambda: loss(output)), ext.DiagGGNExact())
    assert_same(reference.flat(found.values()), expected)


def cube(saves_slope=False, decorate=lambda backward: backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(3 * x**2 if saves_slope else x)
            return x**3

        @staticmethod
        @decorate
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] if saves_slope else 3 * ctx.saved_tensors[0] ** 2)

    return nn.Sequential(nn.Linear(3, 2), Net(lambda _, x: Cube.apply(x)))


# ---- a backward pass ----


@refused(errors.CoupledSamplesError, "in or before module 'attend'.*batch_first", "batch_first", "batch_dim")
def attention_over_the_batch(remedy):
    attend = nn.MultiheadAttention(4, 2, batch_first=remedy == "batch_first")
    model = extend(
        Net(lambda m, x: m.attend(x, x, x)[0], attend=attend), batch_dim=1 if remedy == "batch_dim" else None
    )
    output = model(randn(5, 3, 4))
    assert_batch_grad(model, squares(output.transpose(0, 1) if remedy == "batch_dim" else output))


@refused(errors.CoupledSamplesError, "module '0'.*must track running statistics", "track")
def batch_norm_without_statistics(remedy):
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False, track_running_stats=bool(remedy)), nn.Linear(3, 2))
    assert_batch_grad(model, squares(extend(model).eval()(randn(5, 3))))


@refused(errors.UnattributableError, "parameter '0.weight'.*which samples", "rows", "share", "penalty")
def term_of_a_parameter_and_data(remedy):
    model = extend(mlp())
    losses, term = squares(model(x := randn(5, 3))), (model[0].weight * randn(4, 3)).sum()
    if remedy == "rows":
        losses, term = losses + squares(per_sample(x @ model[0].weight.T)), 0
    if remedy == "share":
        losses, term = per_sample(losses + term / 5), 0
    assert_batch_grad(model, losses, losses.sum() + (penalty(term) if remedy == "penalty" else term))


@refused(errors.UnattributableError, "penalty depends on the batch", "no mark")
def penalty_of_the_outputs(remedy):
    model = extend(mlp())
    output, mark = model(randn(5, 3)), torch.clone if remedy else penalty
    assert_ggn_diagonal(model, output, lambda o: o.square().sum() + mark(o.pow(4).sum()))


@refused(errors.BatchError, r"shape \[5, 2\] has no axis batch_dim=3", "axis", "state")
def missing_axis(remedy):
    output = (model := extend(mlp(), batch_dim=0 if remedy == "axis" else 3))(randn(5, 3))
    assert_batch_grad(model, squares(per_sample(output) if remedy == "state" else output))


@refused(errors.UnsupportedError, "likelihood reads an output without a row", "expand")
def likelihood_of_a_shared_output(remedy):
    def forward(model, x):
        return model.layer(x), model.scale.exp().expand(5, 2) if remedy else model.scale.exp()

    model = extend(Net(forward, layer=nn.Linear(3, 2), scale=nn.Parameter(randn(2))))

    def of_the_bias(likelihood):
        torch.manual_seed(0)
        with extract(ext.DiagGGNMC(likelihood=likelihood)):
            outputs = model(randn(5, 3))
            outputs[0].square().sum().backward()
        return model.layer.bias.diag_ggn_mc

    assert_same(of_the_bias(lambda o: Normal(*o)), of_the_bias(lambda o: Normal(o[0], o[1].detach())))


@refused(errors.UnsupportedError, "FftR2C after module 'layer'.*Use KFLR", "KFLR")
def complex_values_under_kfra(remedy):
    model = Net(lambda m, x: torch.view_as_real(torch.fft.fft(m.layer(x))), layer=nn.Linear(3, 4))
    found = extracted(model, lambda: squares(model(randn(5, 3))).sum(), ext.KFLR() if remedy else ext.KFRA())
    assert_same(found["layer.bias"][0], 2 * 5 * 4 * torch.eye(4))


@refused(errors.UnsupportedError, "Cube.apply in module '1'.*save_for_backward", "save the input")
def saved_slope(remedy):
    model, x = cube(saves_slope=not remedy), randn(5, 3)
    found = extracted(model, lambda: squares(model(x)).sum(), ext.DiagHessian())
    assert_same(reference.flat(found.values()), reference.hessian(squares(model(x)).sum(), model).diagonal())


@refused(errors.UnsupportedError, "Cube.apply in module '1'.*once_differentiable", "undecorated", "reverse")
def differentiable_once(remedy):
    model = cube() if remedy == "undecorated" else cube(decorate=torch.autograd.function.once_differentiable)
    found = backjac.input_jacobian(model, x := randn(5, 3), mode="reverse" if remedy == "reverse" else "forward")
    assert_same(found, reference.input_jacobian(model, x))


@refused(errors.NonFiniteError, "has reached Cube.apply in module '1'", "repair")
def samples_that_are_not_finite(remedy):
    model = extend(cube())
    assert_batch_grad(model, squares(model(randn(5, 3) * (1 if remedy else torch.nan))))


@refused(errors.UnsupportedError, "results for different batches", "zero_grad")
def accumulation_over_parts(remedy):
    model = extend(nn.Sequential(extend(nn.Linear(3, 3)), extend(nn.Linear(3, 2))))
    with extract(ext.BatchL2Grad(), accumulate=True):
        for part, samples in zip(model, (4, 2)):
            squares(part(randn(samples, 3))).sum().backward()
    if remedy:
        model.zero_grad()
    with extract(ext.BatchL2Grad(), accumulate=True):
        squares(model(randn(5, 3))).sum().backward()
    assert [len(p.batch_l2) for p in model.parameters()] == [5] * 4


# ---- Jacobians, operators and scores ----


@refused(TypeError, "picks one.*params=", "pick")
def several_outputs(remedy):
    model, x = Net(lambda m, x: (m.layer(x), x), layer=nn.Linear(3, 1)), randn(5, 3)
    function = (lambda x: model(x)[0]) if remedy else model
    found = backjac.param_jacobian(function, x, params=dict(model.named_parameters()) if remedy else None)
    assert_same(found["layer.weight"], x[:, None, None])


@refused(ValueError, "no parameters.*requires_grad_", "unfreeze")
def frozen_model(remedy):
    model, (x, y) = mlp().requires_grad_(bool(remedy)), data()
    assert_same(matrix(Hessian(model, F.mse_loss, (x, y))), reference.hessian(F.mse_loss(model(x), y), model))


@refused(errors.NotExtendedError, "not computed from the model's outputs", "Hessian")
def loss_without_the_outputs(remedy):
    layer = nn.Linear(3, 2, bias=False)
    operator = (Hessian if remedy else GGN)(layer, lambda *_: layer.weight.square().sum(), data(), reduction="sum")
    assert_same(matrix(operator), 2 * torch.eye(6))


@refused(errors.CoupledSamplesError, r"per_sample\(terms\)", "own terms")
def contrastive_scores(remedy):
    def terms(pair):
        return F.cross_entropy(pair[0] @ (pair[1].detach() if remedy else pair[1]).T, torch.arange(5), reduction="none")

    model, x = Net(lambda m, a, b: (m.left(a), m.right(b)), left=mlp(), right=mlp()), (randn(5, 3), randn(5, 3))
    state = per_sample if remedy else torch.clone
    scores = self_influence(model, lambda pair, _: state(terms(pair)).sum(), (x, None), reduction="sum")
    assert_same(scores, reference.jacobian(terms(model(*x)), model).square().sum(1))


@refused(ValueError, "indefinite, so it defines no cosine", "damping")
def cosine_under_a_hessian(remedy):
    model, batch = mlp(), (randn(9, 3), 9 * randn(9, 2))
    options = {"curvature": Hessian(model, F.mse_loss, batch), "damping": 100 if remedy else 0.01, "cosine": True}
    assert_same(influence(model, F.mse_loss, batch, batch, **options).diagonal(), torch.ones(9), 1e-8)


@refused(errors.UnsupportedError, "a solve for each token", "Kronecker")
def own_influence_of_tokens(remedy):
    model, batch = mlp(), (randn(5, 4, 3), randn(5, 4, 2))
    curvature = (Kronecker if remedy else GGN)(model, F.mse_loss, batch)
    assert self_influence(model, F.mse_loss, batch, curvature=curvature, damping=1, per_token=True).shape == (5, 4)


@refused(errors.UnsupportedError, r"one number of positions.*\[2, 4\]", "one output")
def tokens_of_two_outputs(remedy):
    def loss(outputs, _):
        return sum(output.square().sum() for output in outputs[: 1 if remedy else 2])

    model, batch = Net(lambda m, x: (m.layer(x), m.layer(x[:, :2])), layer=mlp()), (randn(5, 4, 3), None)
    assert_same(influence(model, loss, batch, batch, per_token=True).sum(2), influence(model, loss, batch, batch))


@refused(ValueError, "its denominator is no count", "count")
def clamped_denominator(remedy):
    def loss(output, weights):
        return output.square().sum() / weights.sum().clamp(min=1)

    model, x, count = mlp(), randn(8, 3), (lambda _, weights: weights.sum().clamp(min=1)) if remedy else None
    found = matrix(Hessian(model, loss, [(x[:4], torch.ones(4)), (x[4:], torch.zeros(4))], reduction=count))
    assert_same(found, reference.hessian(model(x).square().sum() / 5, model))


# ---- private training ----


@refused(errors.CoupledSamplesError, r"\(module '1' \(BatchNorm1d\)\)", "track", "alone")
def private_batch_norm(remedy):
    norm = nn.BatchNorm1d(1, track_running_stats=remedy == "track")
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), norm, nn.Flatten(), nn.Linear(4, 3)).eval()
    assert_right(model, classify, points(4), micro_batch_size=1 if remedy == "alone" else None)


@refused(errors.CoupledSamplesError, "Buffer '1.running_", "untracked")
def private_instance_norm(remedy):
    norm = nn.InstanceNorm1d(1, track_running_stats=not remedy)
    assert_right(nn.Sequential(nn.Unflatten(1, (1, 4)), norm, nn.Flatten(), nn.Linear(4, 3)), classify, points(4))


@refused(errors.UnsupportedError, "lazy module", "run it")
def private_lazy_module(remedy):
    model = nn.LazyLinear(3)
    if remedy:
        model(randn(1, 4))
    assert_right(model, classify, points(4))


@pytest.mark.parametrize(("program", "error", "message", "remedies"), PROGRAMS)
def test_each_remedy_works(program, error, message, remedies):
    with pytest.raises(error, match=message):
        program(None)
    for remedy in remedies:
        program(remedy)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("is_returned", [False, True])
def test_nested_tensors_are_refused(layout, is_returned):
    def forward(model, x):
        nested = torch.nested.as_nested_tensor(list(model.layer(x)), layout=layout)
        return nested if is_returned else nested.to_padded_tensor(0)

    model = extend(Net(forward, layer=nn.Linear(3, 2)))
    output = model(randn(5, 4, 3))
    with pytest.raises(errors.BackjacError, match="(module 'layer'|The model).* returns a nested tensor"):
        extracted(model, lambda: (output.to_padded_tensor(0) if is_returned else output).sum(), ext.BatchGrad())


# ---- where the remedy is to pass something else ----


def training(model=None, optimizer=None, dataset=None):
    model = mlp() if model is None else model
    settings = {"batch_size": 2, "steps": 1, "max_norm": 1, "noise_multiplier": 1}
    return PrivateTraining(model, optimizer, dataset or points(4), print, **settings)


def shrunk_data():
    steps = private(nn.Linear(4, 3), classify, items := list(points(4)))
    items.pop()
    list(steps)


def zero_model():
    layer = nn.Linear(3, 2, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def solve(**options):
    GGN(mlp(), F.mse_loss, data()).solve(randn(26), 1.0, **options)


def jacobian_by(params):
    backjac.param_jacobian(mlp(), randn(5, 3), params=params)


class WithoutReduce(ext.Extension):
    attribute = "nothing"


MISTAKES = {
    "got text.*tokenizer": lambda: influence(mlp(), F.mse_loss, data(), ["one text", "another"]),
    "got a Linear. Pass its .parameters": lambda: GGN(model := mlp(), F.mse_loss, data(), params=model[0]),
    "penalty takes one tensor, but got a list": lambda: penalty([]),
    "WithoutReduce must define reduce": lambda: extracted(m := mlp(), lambda: m(randn(5, 3)).sum(), WithoutReduce()),
    "lossfunc must be a module or a function, but got None": lambda: matrix(GGN(mlp(), None, data())),
    "Parameter 'w' must be a tensor": lambda: jacobian_by({"w": 1.0}),
    "Two parameters are named 'w'": lambda: jacobian_by([("w", randn(1)), ("w", randn(1))]),
    "no rule for scale_jac_mat_prod": lambda: backjac.derivatives_of(nn.Tanh(), randn(2, 3)).param_jac_mat_prod(
        "scale", randn(1, 3)
    ),
    "max_iter must be an integer of at least 1": lambda: solve(max_iter=0),
    "preconditioner must be a Kronecker or a Diagonal": lambda: solve(preconditioner=torch.eye(26)),
    "No prior is likeliest": lambda: Kronecker(zero_model(), F.mse_loss, data(), summed=True).likeliest_prior(),
    "load_state_dict takes the state itself": lambda: KFAC(mlp()).load_state_dict("state.pt"),
    "it has 4 tensors, not 2": lambda: Diagonal(m := mlp(), F.mse_loss, data()).predictive_variance(
        m, randn(2, 3), 1.0, params=["0.weight", "0.bias"]
    ),
    "Both groups 0 and 1 hold parameter '2.bias'": lambda: ext.ClippedGradSum(
        1, groups=[(m := extend(mlp())).parameters(), [m[2].bias]]
    ),
    "but got an object of type Sequential": lambda: extract(mlp()),
    "model must be an instance of nn.Module": lambda: training(print),
    "optimizer must be a torch.optim.Optimizer": lambda: training(optimizer=mlp()),
    "not sparse. Use Adam": lambda: training(optimizer=torch.optim.SparseAdam(mlp().parameters())),
    "no parameter that requires grad": lambda: training(optimizer=torch.optim.SGD([randn(1)])),
    "no state of private training": lambda: private(mlp(), classify, points(4)).load_state_dict(mlp().state_dict()),
    "data set has changed its length": shrunk_data,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        MISTAKES[message]()


def test_models_that_private_training_refuses():
    split = nn.DataParallel(nn.Linear(4, 3))
    split.device_ids = [0, 1]
    for model, message in (nn.Linear(4, 3, dtype=torch.complex128), "'weight' is complex"), (split, "DataParallel"):
        with pytest.raises(errors.UnsupportedError, match=message):
            list(private(model, classify, points(4)))


def test_a_warning_points_to_the_users_line():
    optimizer = KFAC(model := mlp())
    model(randn(5, 3) * torch.nan).square().sum().backward()
    with pytest.warns(backjac.optim.SkippedStepWarning) as skipped:
        optimizer.step()
    model = nn.Embedding(4, 3, scale_grad_by_freq=True)
    with pytest.warns(errors.SlowPathWarning) as slow:
        extracted(model, lambda: model(torch.randint(4, (5, 3))).sum(), ext.BatchGrad())
    assert (skipped[0].filename, slow[0].filename) == (__file__, extracted.__code__.co_filename)


def test_mistakes_with_an_index(tmp_path):
    model, (x, y) = mlp(), data()
    index = GradientIndex.build(tmp_path / "whole", model, F.mse_loss, (x, y), curvature=None)
    with pytest.raises(errors.BatchError, match="queries holds no sample"):
        index.project(model, F.mse_loss, iter([]))
    with pytest.raises(errors.NonFiniteError, match=r"query \d+ is NaN"):
        index.project(model, nn.MSELoss(reduction="sum"), (x, y * torch.nan))
    with pytest.raises(ValueError, match="5 queries, but positions has 1 rows"):
        index.rescore(model, F.mse_loss, (x, y), (x, y), torch.tensor([[0]]))
    indefinite = Diagonal(model, F.mse_loss, (x, 99 * y), kind="hutchinson")
    with pytest.raises(ValueError, match="cannot whiten"):
        GradientIndex.build(tmp_path / "small", model, F.mse_loss, (x, y), curvature=indefinite, damping=0.01, size=8)
    assert (
        len(GradientIndex.build(tmp_path / "small", model, F.mse_loss, (x, y), curvature=indefinite, damping=1e4)) == 5
    )
