"""An extended model is still an ordinary model."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac._torch.runtime import named_parameters
from backjac.extensions import KFAC, BatchGrad, DiagGGNExact, Variance
from test.checks import assert_batch_grad, mlp, shares_of
from test.zoo import Net

close = torch.testing.assert_close


def test_same_object_outputs_gradients_and_keys(device):
    model, x, _ = mlp(device)
    plain = backjac.unextend(copy.deepcopy(model))
    assert backjac.extend(model, use_converter=True, debug=True) is model and backjac.backpack is backjac.extract
    assert len(model._forward_hooks) == 1 and not plain._forward_hooks and not plain[0]._forward_pre_hooks
    assert list(model.state_dict()) == list(plain.state_dict()) and torch.equal(model(x), plain(x))
    for each in (model, plain):
        each(x).sum().backward()
    assert all(torch.equal(p.grad, q.grad) for p, q in zip(model.parameters(), plain.parameters()))


def _saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _saved_and_loaded])
def test_copies_made_at_any_moment_are_extended_models_of_their_own(clone, device):
    model, x, y = mlp(device)
    loss = F.cross_entropy(model(x), y)
    with backjac.extract(BatchGrad(), KFAC()):
        copies = [clone(model)]
        loss.backward()
    for each in [*copies, clone(model)]:
        assert_batch_grad(each, shares_of(each(x), y))
        assert not backjac.unextend(each)._forward_hooks
    assert_batch_grad(model, shares_of(model(x), y))


def test_torch_func_and_compile_run_it(device):
    model, x, _ = mlp(device)
    close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    expected = torch.autograd.functional.jacobian(model, x[0])
    close(torch.func.vmap(torch.func.jacrev(model))(x)[0], expected)
    close(torch.func.jacfwd(model)(x[0]), expected)


def test_padded_transformer_encoder_without_grad(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).to(device).eval()
    x, mask = torch.randn(2, 3, 4, device=device), torch.tensor([[0, 0, 1], [0, 0, 0]], device=device).bool()
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=mask)
        close(backjac.extend(model)(x, src_key_padding_mask=mask), expected)


def test_a_hook_added_after_extend_belongs_to_the_model(device):
    model, x, _ = mlp(device)
    model.register_forward_hook(lambda module, args, out: out.view(10, 2)[::2] * module[2].bias[:2])
    assert_batch_grad(model, model(x).sum(1))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_forward_pass_leaves_no_state(error, device):
    def fail(_, x):
        raise error

    model, x, y = mlp(device)
    with pytest.raises(error):
        mlp(device, Net(fail))[0](x)
    assert_batch_grad(model, shares_of(model(x), y))


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_its_graph_with_the_collector_off(backward, device):
    def keep(m, x):  # a module that holds on to its output must not form a cycle through the graph
        m.last = x.tanh()
        return m.last

    model, x, y = mlp(device, Net(keep), nn.LayerNorm(6))
    lossfunc, inputs, counts = backjac.extend(nn.CrossEntropyLoss()), [], []
    gc.collect()
    gc.disable()
    try:
        for step in range(31):
            batch = x.clone()
            inputs.append(weakref.ref(batch))
            loss = lossfunc(model(batch), y)
            if backward:
                with backjac.extract(BatchGrad(), Variance(), DiagGGNExact(), KFAC()):
                    loss.backward()
            if step in (10, 30):
                inputs = [reference for reference in inputs if reference() is not None]
                counts.append(len(gc.get_objects()))
        weight = weakref.ref(model[0].weight)
        del model, loss
        assert len(inputs) == 1 and counts[1] <= counts[0] + 5 and weight() is None
    finally:
        gc.enable()


def test_parameters_are_named_as_pytorch_names_them():
    shared, tied = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    tied.weight = shared.weight
    model = nn.ModuleDict({"a": nn.Sequential(nn.LayerNorm(2), shared), "b": shared, "c": tied, "none": None})
    model.own = nn.ParameterList([shared.bias, torch.ones(1)])

    class Renaming(nn.Sequential):
        def named_parameters(self, *args, **kwargs):
            return ((name.upper(), each) for name, each in super().named_parameters(*args, **kwargs))

    class Hiding(nn.Sequential):
        def named_modules(self, *args, **kwargs):
            return iter(())

    for each in (
        model,
        Renaming(model),
        nn.Sequential(shared, Hiding(model)),
        *([torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))] if hasattr(torch.jit, "script") else []),
    ):
        found = [(name, id(parameter)) for name, parameter in named_parameters(each).items()]
        assert found == [(name, id(parameter)) for name, parameter in each.named_parameters()]
