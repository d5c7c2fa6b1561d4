"""Common models are right, and never take the last resort. Registered layers get the fast path."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.derivatives import Derivatives
from backjac.derivatives.registry import RULES
from backjac.engine import Linearization, recording
from backjac.engine.ops import recurrent
from backjac.errors import CoupledSamplesError, NotExtendedError, SlowPathWarning, UnsupportedError
from backjac.extensions import BatchGrad, DiagGGNExact
from benchmarks import workloads
from test import reference
from test.checks import assert_batch_grad, mlp, shares_of, stored
from test.zoo import AWKWARD, CASES, Case, Net

FAST = pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")
close = torch.testing.assert_close


@pytest.mark.parametrize("name", [name for name in CASES if name != "graph/checkpoint_reentrant"])
def test_no_case_of_the_zoo_takes_the_last_resort(name, device):
    case = CASES[name]().to(device)
    table = backjac.explain(case.model, case.x)
    assert list(table) == list(reference.trainable(case.model))
    assert {handling.path for handling in table.values()} <= {"structured", "generic", "unused"}


def test_explain_prints_rule_path_and_reason(capsys):
    for name, row in [
        ("param/weight_norm", "original1 Linear generic a derivative class gives factors at Addmm in module '1'"),
        ("param/layer_scale", "1.gamma Mul generic broadcast over the samples"),
        ("param/unused_layer", "1.unused.bias - unused"),
        ("awkward/bilinear", "1.b.weight Trilinear last resort no rule"),
        ("share/tied_embedding_head", "0.weight Embedding + Linear structured"),
    ]:
        case = (CASES | AWKWARD)[name]()
        backjac.explain(case.model, case.x)
        assert row in " ".join(capsys.readouterr().out.split())
        assert not case.model._forward_hooks


@pytest.mark.parametrize("name", ["resnet", "autoencoder"])
@FAST
def test_workloads(name, device):
    model, x, y, loss = workloads.WORKLOADS[name](2)
    case = Case(model.double(), x.double(), y.double() if y.is_floating_point() else y, loss).to(device)
    backjac.extend(case.model)
    assert_batch_grad(case.model, reference.loss_shares(case.loss, case.model(case.x), case.y))


def _language_model(kind, attention):
    import transformers

    options = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=8, num_key_value_heads=1, **options)
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=attention)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("kind", "attention"), [("gpt2", "sdpa"), ("gpt2", "eager"), ("llama", "sdpa"), ("bert", "sdpa")]
)
@FAST
def test_hugging_face_models_called_the_usual_way(kind, attention, checkpointing, device):
    model = backjac.extend(_language_model(kind, attention).to(device).train())
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(1, 11, (4, 4), device=device)  # as many tokens as samples
    mask = (torch.arange(4) < torch.tensor([4, 2, 3, 4])[:, None]).to(device)
    labels = ids.masked_fill(~mask, -100)
    out = model(input_ids=ids, attention_mask=mask.long(), labels=labels)
    logits, labels = (out.logits, labels) if kind == "bert" else (out.logits[:, :-1], labels[:, 1:])
    shares = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1) / (labels >= 0).sum()
    assert_batch_grad(model, shares, out.loss, tolerance=1e-5)


@pytest.mark.parametrize("balanced", [False, True])
@FAST
def test_a_mixture_of_experts_with_its_grouped_products_and_router_loss(balanced, device):
    model = backjac.extend(_language_model("mixtral", "sdpa").to(device))
    ids = torch.randint(11, (3, 4), device=device)
    out = model(input_ids=ids, labels=ids, output_router_logits=balanced)
    outputs = [out.logits, *(out.router_logits or ())]
    seeds = torch.autograd.grad(out.loss, out.logits, retain_graph=True)
    if balanced:  # partial derivatives, so by copies that nothing else reads
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        copies = tuple(logits.detach().requires_grad_() for logits in out.router_logits)
        balance = load_balancing_loss_func(copies, model.num_experts, model.num_experts_per_tok)
        seeds += torch.autograd.grad(model.router_aux_loss_coef * balance, copies)
    shares = sum((output * seed).view(3, -1).sum(1) for output, seed in zip(outputs, seeds))
    assert_batch_grad(model, shares, out.loss, tolerance=1e-6)


@pytest.mark.parametrize("name", ["awkward/indexed_biases", "awkward/selected_matrices"])
def test_a_lookup_in_a_bare_table_is_an_embedding(name):
    case = AWKWARD[name]()
    assert backjac.explain(case.model, case.x)["1.p"][:2] == ("Embedding", "structured")


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
@FAST
def test_the_fused_float32_lstm(options, device):
    def forward(m, x):
        start = m.start.expand(m.core.num_layers * (1 + m.core.bidirectional), len(x), -1).contiguous()
        out, (hidden, cell) = m.core(x if m.core.batch_first else x.transpose(0, 1), (start, start.tanh()))
        return (out if m.core.batch_first else out.transpose(0, 1)).sum(1)[:, :4] + hidden[-1] * cell[0]

    model = nn.Sequential(
        nn.Linear(2, 3), Net(forward, core=nn.LSTM(3, 4, **options), start=nn.Parameter(torch.randn(4)))
    )
    case = Case(model.double(), torch.randn(3, 3, 2).double(), torch.tensor([0, 1, 3]), nn.CrossEntropyLoss())
    grads, diagonal = reference.batch_grad(case), reference.diag_ggn(case)
    with backjac.extract(BatchGrad(), DiagGGNExact()):
        case.loss(backjac.extend(model.float().to(device))(case.x.float().to(device)), case.y.to(device)).backward()
    loose = {"rtol": 1e-4, "atol": 1e-6, "check_dtype": False, "check_device": False}
    close(stored(model), grads, **loose)
    close(stored(model, "grad"), {name: g.sum(0) for name, g in grads.items()}, **loose)
    close(stored(model, "diag_ggn_exact"), diagonal, **loose)


@pytest.mark.parametrize("mode", range(4))
def test_recurrent_layers_written_out_from_what_cudnn_saves(mode, monkeypatch):
    kind, options = [(nn.RNN, {"nonlinearity": "relu"}), (nn.RNN, {}), (nn.LSTM, {}), (nn.GRU, {})][mode]
    layer = kind(2, 3, 2, batch_first=True, bidirectional=True, **options)
    x, hx, cx = torch.randn(5, 4, 2), torch.randn(4, 5, 3), torch.randn(4, 5, 3) if mode == 2 else None
    node = SimpleNamespace(
        input=x, hx=hx, cx=cx, weight=list(layer.parameters()), weight_stride0=4, train=True, batch_sizes=()
    )
    vars(node).update(vars(layer), mode=mode)
    for reader in ("saved", "option"):
        monkeypatch.setattr(recurrent, reader, getattr)
    out, state = layer(x, hx if cx is None else (hx, cx))
    close(recurrent.CudnnRnn.write_out(node), [out, *([state] if cx is None else state)])
    node.dropout = 0.5
    assert recurrent.CudnnRnn.write_out(node) is None


class _Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).sum(0)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(6))

    def forward(self, x):
        return _Gain.apply(x, self.gain)


@pytest.fixture
def rule():
    @backjac.register(Gain)
    class GainDerivatives(Derivatives):
        error = 1

        def jac_mat_prod(self, mat):
            return mat * self.module.gain

        def jac_t_mat_prod(self, mat):
            return mat * self.module.gain * self.error

        def gain_jac_mat_prod(self, mat):
            return mat[:, None] * self.input

        def gain_jac_t_mat_prod(self, mat, sum_batch=True):
            return (mat * self.input).sum(1) if sum_batch else mat * self.input

    yield GainDerivatives
    del RULES[Gain]


@FAST
def test_a_registered_layer_takes_the_fast_path_for_every_quantity(rule, device):
    model, x, y = mlp(device, Gain(), nn.ReLU(inplace=True))
    model[1].register_forward_hook(lambda module, args, out: 2 * out)
    assert backjac.explain(model, x)["1.gain"][:2] == ("GainDerivatives", "structured")
    assert_batch_grad(model, shares_of(model(x), y))
    with backjac.extract(DiagGGNExact()):
        F.cross_entropy(model(x), y).backward()
    with recording(model):
        tangent = torch.randn(1, 6).to(x)
        (pushed,) = Linearization([model(x)], [model[1].gain], plain=True).jvp([tangent])
    case = Case(backjac.unextend(model), x, y, nn.CrossEntropyLoss())
    close(stored(model, "diag_ggn_exact"), reference.diag_ggn(case))
    close(pushed[0], reference.jacobians(case)["1.gain"] @ tangent[0])


def test_a_call_that_the_rule_does_not_describe_is_left_to_autograd(rule, device):
    model, x, y = mlp(device, Net(lambda m, x: checkpoint(m.a, x, use_reentrant=False) + m.b(x), a=Gain(), b=Gain()))
    del model[1].b.gain
    model[1].b.gain = 2 * model[0].bias  # no parameter of the layer's own
    with pytest.warns(SlowPathWarning):
        assert_batch_grad(model, shares_of(model(x), y))


def test_verify(rule, device):
    model, x, y = mlp(device, Gain(), nn.Dropout(0.3))
    state = torch.get_rng_state()
    assert max(backjac.verify(backjac.unextend(model), nn.CrossEntropyLoss(), x, y).values()) < 1e-12
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None and not vars(p) for p in model.parameters())
    rule.error = 1.0005
    with pytest.raises(AssertionError, match=r"'0\.weight'"):
        backjac.verify(model, F.cross_entropy, {"input": x}, y)
    with pytest.raises(NotExtendedError, match="trainable"):
        backjac.verify(model.requires_grad_(False), F.cross_entropy, x, y)
    with pytest.raises(TypeError, match="nn.Module"):
        backjac.explain(torch.tanh, x)


def test_verify_finds_coupling_that_no_graph_shows_and_keeps_running_statistics(device):
    _, x, y = mlp(device)
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 4)).to(x)
    with pytest.raises(CoupledSamplesError, match="BatchNorm in training mode.*no gradient"):
        backjac.verify(model, F.cross_entropy, x, y)
    assert model[0].num_batches_tracked == 0 and not model[0].running_mean.any()


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("name", AWKWARD)
def test_forward_sweeps_through_operations_without_a_rule(name, device):
    case, jacobians = AWKWARD[name]().to(device), reference.jacobians(AWKWARD[name]())
    parameters = reference.trainable(case.model)
    tangents = [torch.randn(2, *p.shape).double() for p in parameters.values()]
    (pushed,) = Linearization([case.model(case.x)], list(parameters.values()), plain=True).jvp(
        [t.to(device) for t in tangents]
    )
    expected = sum(
        torch.einsum("nop,vp->vno", J.reshape(*J.shape[:2], -1), t.view(2, -1))
        for J, t in zip(jacobians.values(), tangents)
    )
    close(pushed.flatten(2), expected, check_device=False)


@pytest.mark.parametrize(
    "backward", [torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g), lambda ctx, g: g + g.detach()]
)
def test_a_backward_that_cannot_be_differentiated_has_no_forward_sweep(backward, device):
    double = type(
        "Double",
        (torch.autograd.Function,),
        {"forward": staticmethod(lambda ctx, x: 2 * x), "backward": staticmethod(backward)},
    )
    model, x, y = mlp(device, Net(lambda m, x: double.apply(x)))
    assert_batch_grad(model, shares_of(model(x), y))
    with pytest.raises(UnsupportedError, match="reverse"):
        Linearization([model(x)], [model[0].bias], plain=True).jvp([model[0].bias.detach()[None]])
