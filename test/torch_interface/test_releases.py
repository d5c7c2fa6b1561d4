"""A release of torch that lacks a piece, or has changed it, gives one error. Each piece has one home."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import backjac
from backjac import _torch
from backjac._torch import passes, probes, support
from backjac.errors import UnsupportedError
from backjac.extensions import DiagGGNExact
from test.checks import mlp
from test.zoo import Net

VERSIONS = rf"torch {re.escape(torch.__version__)} lacks or has changed.*{support.NEWEST_TESTED}"


def test_a_missing_name_stops_the_import():
    program = "import torch; del torch._C._is_alias_of; import backjac"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(f"UnsupportedError: .*_is_alias_of.*{VERSIONS}", result.stderr)


def _past_the_entry(*args, **kwargs):
    return None


def _renamed_argument(root, retain_graph):
    torch.autograd._engine_run_backward((root,), (None,), retain_graph, False, (), accumulate=True)


@pytest.mark.parametrize(
    ("owner", "name", "value", "piece"),
    [
        (torch.autograd, "backward", _past_the_entry, "entry point"),
        (torch.autograd, "backward", _renamed_argument, "entry point"),
        (passes, "current_task", lambda: None, "state of autograd"),
        (passes, "current_task", lambda device: -1, "state of autograd"),
        (torch.Tensor, "_version", 0, "base and version"),
    ],
)
def test_a_change_of_behaviour_is_found_by_a_probe(owner, name, value, piece, monkeypatch):
    entry = torch.autograd._engine_run_backward
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(UnsupportedError, match=f"{piece}.*{VERSIONS}"):
        probes.check()
    assert torch.autograd._engine_run_backward is entry


def test_the_probes_hold_in_any_mode_and_draw_no_random_number():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autograd.graph.save_on_cpu():
        probes.check()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_changed_checkpoint(device, monkeypatch):
    model, x, y = mlp(device, Net(lambda m, x: torch.utils.checkpoint.checkpoint(F.softsign, x, use_reentrant=False)))
    loss = F.cross_entropy(model(x), y)
    monkeypatch.setattr(torch.utils.checkpoint._CheckpointFrame, "weak_holders", property(), raising=False)
    with pytest.raises(UnsupportedError, match=f"checkpoint.*{VERSIONS}"), backjac.extract(DiagGGNExact()):
        loss.backward()


def test_a_changed_compiler(monkeypatch):
    monkeypatch.delattr("torch._dynamo.eval_frame._stance")
    with pytest.raises(UnsupportedError, match=f"stance.*{VERSIONS}"), backjac.extract(DiagGGNExact()):
        pass


def test_a_setting_that_a_node_no_longer_has():
    with pytest.raises(UnsupportedError, match=f"'eps' for Exp.*{VERSIONS}"):
        _torch.option(nn.Parameter(torch.ones(())).exp().grad_fn, "eps")


def test_the_users_own_error_is_not_blamed_on_the_release():
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * ctx.misspelt)

    result = Faulty.apply(nn.Parameter(torch.ones(2)))
    with pytest.raises(AttributeError, match="misspelt"):
        _torch.call(result.grad_fn, [torch.ones(2)])


PRIVATE_ATTRIBUTE = re.compile(r"_(raw_)?saved_\w*|_(base|version|modules|input_metadata|sequence_nr|forward_hooks)")


def private_uses(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            is_foreign = PRIVATE_ATTRIBUTE.fullmatch(node.attr) and not text.startswith("self._")
            if is_foreign or re.match(r"(torch|nn|F|_?aten|Tensor)(\.\w+)*\._[^_]", text):
                yield text
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [".".join(filter(None, [getattr(node, "module", ""), each.name])) for each in node.names]
            yield from (name for name in names if name.startswith("torch.") and "._" in name)
        elif isinstance(node, ast.Constant) and str(node.value).startswith(("_saved_", "_raw_saved_")):
            yield node.value


def test_no_other_package_uses_the_private_interface():
    package = Path(backjac.__file__).parent
    others = [file for file in package.rglob("*.py") if package / "_torch" not in file.parents]
    assert [(file.name, use) for file in others for use in private_uses(ast.parse(file.read_text("utf-8")))] == []
    assert len(list(private_uses(ast.parse("import torch._C; torch._foreach_abs(x._version)")))) == 3
