"""All of PyTorch's private interface that backjac uses. No other package touches it."""

# ruff: noqa: F401
from backjac._torch import probes
from backjac._torch.calls import call, call_stacked
from backjac._torch.graph import (
    MEAN,
    AccumulateGrad,
    Edge,
    Layout,
    Node,
    aligned_edges,
    creation_order,
    edge_of,
    flat_layouts,
    has_custom,
    has_hooks,
    has_nested_output,
    hooks_registered,
    is_custom,
    kind_of,
    layout_of,
    layouts,
    operands_of,
    option,
    options_reader,
    parse_layouts,
    register_first_hook,
)
from backjac._torch.kernels import flat_copy
from backjac._torch.passes import in_backward, keeps_graph, read_call
from backjac._torch.saved_tensors import can_save, has_saved_tensor_hooks, saved, saves_tensors, stored_tensors
from backjac._torch.tensors import (
    base_of,
    grad_fn_of,
    has_storage,
    is_alias,
    is_batched,
    stored_values,
    unwrapped,
    version,
)

probes.check()
