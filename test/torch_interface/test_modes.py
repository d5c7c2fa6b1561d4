"""What following the batch relies on."""

import pickle

import torch
from torch import nn

from backjac import _torch
from backjac._torch import modes, runtime


class Seeing(modes.FunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_a_mode_is_popped_only_from_the_top_and_removed_from_anywhere():
    lower, upper, x = Seeing(), Seeing(), torch.ones(1)
    lower.push()
    with upper:
        assert not lower.pop()
        x.sin()
        lower.remove()
        x.detach()
    lower.push()
    assert lower.pop() and not lower.pop() and not torch.overrides.has_torch_function((x,))
    assert (lower.seen, upper.seen) == ([torch.Tensor.sin], [torch.Tensor.sin, torch.Tensor.detach])


def test_the_forward_of_a_custom_function_is_told_from_no_grad():
    class Telling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * modes.in_custom_forward()

    with torch.no_grad():
        assert not modes.in_custom_forward() and Telling.apply(torch.ones(())) == 1


def test_nodes_are_numbered_as_they_are_made():
    before = modes.next_creation_order()
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert before == _torch.creation_order(node) < modes.next_creation_order()


def test_an_operator_tells_its_arguments_and_a_call_reads_as_a_node():
    name, names, defaults = modes.signature(torch.ops.aten.cat.default)
    assert (name, names, defaults) == ("cat", ("tensors", "dim"), {"dim": 0})
    assert modes.is_pointwise(torch.ops.aten.eq.Tensor) and not modes.is_pointwise(torch.ops.aten.cat.default)
    index, layouts = torch.arange(2), _torch.layouts(torch.ones(2, requires_grad=True).sin().grad_fn)
    view = modes.CallView({"dims": [0, -1], "index": index}, layouts)
    assert _torch.option(view, "dims") == (0, -1) and _torch.option(view, "dim", None) is None
    assert _torch.saved(view, "index") is index and _torch.layouts(view) == layouts


def count_keywords(module, args, kwargs):
    module.keywords = len(kwargs)


def test_a_stored_hook_can_be_given_the_keywords():
    layer = nn.Identity()
    layer, handle = pickle.loads(pickle.dumps((layer, layer.register_forward_pre_hook(count_keywords))))
    runtime.give_keywords(handle)
    layer(input=torch.ones(1))
    assert layer.keywords == 1


def test_a_replica_is_told_from_its_original():
    layer = nn.Identity()
    assert runtime.is_data_parallel(layer._replicate_for_data_parallel()) and not runtime.is_data_parallel(layer)
