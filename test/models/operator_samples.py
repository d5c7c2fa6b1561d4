"""The rules and both sweeps against plain autograd, over the samples of PyTorch's operator tests (``OpInfo``).

``python -m test.models.operator_samples [DEVICE [SAMPLES [EVERY]]]`` checks that many samples of every EVERY-th
operator. It is a program of its own, since importing those tests freezes PyTorch's global flags.
"""

import itertools
import json
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves

from backjac.engine import Linearization
from backjac.engine.ops import Indexed, Op
from backjac.engine.samples import routes
from backjac.engine.samples.sample_index import NOBODY, SampleIndex
from backjac.errors import NonFiniteError, UnsupportedError


def calls(op, device, count):
    """The differentiable inputs and outputs of some small samples."""
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs(device, torch.float64, requires_grad=True), 8 * count))
    for sample in samples[:: -(-len(samples) // count) or 1]:
        inputs = variables((sample.input, sample.args, sample.kwargs))
        is_small = inputs and all(t.numel() < 2000 for t in inputs)
        if is_small and (outputs := variables(op(sample.input, *sample.args, **sample.kwargs))):
            yield inputs, outputs


def variables(tree):
    tensors = [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.layout == torch.strided]
    return list(dict.fromkeys(t for t in tensors if t.requires_grad and t.dtype == torch.float64 and t.numel()))


def inner(stacks, vectors):
    return sum((s * v).reshape(len(s), -1).sum(1) for s, v in zip(stacks, vectors) if s is not None)


def has_true_owners(step):
    """With the samples on each axis in turn, no rule may give an entry to a sample other than the one it affects."""
    (output, *others), slots = step.used, [slot for slot, layout in step.input_layouts.items() if layout.shape.numel()]
    shape, is_moving = step.layouts[output].shape, step.op.moves or issubclass(step.op, Indexed)
    if (
        others
        or step.op.identity
        or not shape.numel()
        or not (step.op.axis is not Op.axis or is_moving or step.op.broadcasts)
    ):
        return True
    for axis in [axis for axis, size in enumerate(shape) if 1 < size <= 8]:
        outputs = {output: SampleIndex.along(shape, axis)}
        try:
            probed = routes._probe(step, slots, outputs)
        except NonFiniteError:
            continue
        measured = routes.measure(step, slots, outputs) if is_moving else {}
        for slot, true in probed.items():
            for claim in routes.route_by_rule(step, slot, outputs, False, True), measured.get(slot):
                if isinstance(claim, SampleIndex):
                    found = claim.each(step.input_layouts[slot].shape, step.layouts[0].device).flatten()
                    if true is None or ((true.ids != NOBODY) & (true.ids != found)).any():
                        return False
    return True


def is_linear_if_it_says_so(linear, inputs, outputs, seeds):
    if not all(step.is_linear or not step.operands for step in linear.graph.steps):
        return True
    gradients = [
        g
        for g in torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)
        if g is not None and g.requires_grad
    ]
    second = (
        torch.autograd.grad(gradients, inputs, list(map(torch.randn_like, gradients)), True, allow_unused=True)
        if gradients
        else []
    )
    return not any(g is not None and g.any() for g in second)


def verdict(inputs, outputs, columns, has_forward_mode):
    """Both sweeps must give <u, J v>."""
    seeds = [torch.randn(output.shape).to(output) for output in outputs]
    pulled = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, materialize_grads=True)
    pulled = [gradient.to_dense() for gradient in pulled]
    if not all(t.isfinite().all() for t in [*pulled, *outputs]):
        return "not finite"
    tangents = [torch.randn(columns, *t.shape).to(t) for t in inputs]
    expected, linear = inner(tangents, pulled), Linearization(outputs, inputs, plain=True)
    if not (all(map(has_true_owners, linear.graph.steps)) and is_linear_if_it_says_so(linear, inputs, outputs, seeds)):
        return "wrong"
    refusals = UnsupportedError if has_forward_mode else (UnsupportedError, RuntimeError)  # PyTorch's own
    with torch.no_grad():
        found = [inner(linear.vjp([torch.stack([seed] * columns) for seed in seeds]), tangents)]
        try:
            found.append(inner(linear.jvp(tangents), seeds))
        except refusals:
            found.append(None)
    if any(value is not None and not torch.allclose(expected * 0 + value, expected, 1e-6, 1e-8) for value in found):
        return "wrong"
    return "refused" if found[1] is None else "right"


def main(device="cpu", count="6", every="1"):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    verdicts = {}
    for op in op_db[:: int(every)]:
        if op.supports_autograd and torch.float64 in op.supported_backward_dtypes(device):
            for number, call in enumerate(calls(op, device, int(count))):
                found = verdict(*call, 1 + number % 2, op.supports_forward_ad)
                verdicts.setdefault(found, set()).add(op.full_name)
    print(json.dumps({name: sorted(operators) for name, operators in verdicts.items()}))
    sys.exit("wrong" in verdicts)


if __name__ == "__main__":
    main(*sys.argv[1:])
