"""The head of a classifier or a language model: a product with a weight, whose result a softmax normalises.

A fused head never holds all its logits, and has a backward of its own. It is written out as checkpointed chunks of
plain operations, so that the engine knows only that one form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from backjac import _torch
from backjac._torch import Edge, Node, layout_of, runtime
from backjac.blocks.algebra import widened
from backjac.engine._wrapping import Wrapping
from backjac.engine.ops.entrywise import Add
from backjac.engine.ops.op import Fused, op_of
from backjac.engine.ops.products import MatrixProduct
from backjac.engine.ops.softmax import LogSoftmax, Logsumexp

NORMALIZERS = LogSoftmax, Logsumexp
LOGITS_PER_CHUNK = 2**24
FUSED_LOSS_REMEDY = (
    "Replace a fused loss by F.linear_cross_entropy (in the model's forward, and in no checkpoint), or by a plain loss "
    "in checkpointed chunks."
)

_OPERANDS, _WRITTEN_OUT = "backjac.operands", "backjac.written_out"  # keys in ``node.metadata``


def down_to_product(node: Node) -> list[Node]:
    """``node``, the casts, views and scalings below it, and last the matrix product. Empty if they lead to none."""
    chain = [node]
    while not issubclass(op := op_of(chain[-1]), MatrixProduct):
        sources = [source for source, _ in chain[-1].next_functions if source is not None]
        if op is Add:  # a bias
            sources = [source for source in sources if source.next_functions]
        if len(sources) != 1 or not (op.elementwise or op.reshapes or op.moves or op in NORMALIZERS):
            return []
        chain += sources
    return chain


def is_recomputed_head(node: Node) -> bool:
    """Whether this is made from a product that widens its rows, inside a checkpoint."""
    if not (chain := down_to_product(node)) or (rows := chain[-1].next_functions[-2])[0] is None:
        return False
    is_wider = _torch.layouts(chain[-1])[0].shape[-1] > layout_of(rows).shape[-1]
    return is_wider and _torch.has_saved_tensor_hooks(chain[-1])


class FusedHead(Fused):
    """From rows ``[R, D]``, a weight ``[V, D]`` and labels to one number for each row."""

    @staticmethod
    def plain(node: Node) -> list[Tensor] | None:
        """Its outputs again, by `_in_chunks`. None for a call that is not known."""
        raise NotImplementedError

    @classmethod
    def write_out(cls, node: Node) -> list[Tensor] | None:
        """Once for each node: it costs a pass through the head, and the GGN needs the same logits in every graph."""
        if _WRITTEN_OUT not in node.metadata:
            with torch.enable_grad(), torch.autocast(_torch.layouts(node)[0].device.type, enabled=False):
                _keep(node, _WRITTEN_OUT, cls.plain(node))
        return node.metadata[_WRITTEN_OUT]  # type: ignore[no-any-return]


def through_fused_head(edge: Edge) -> Edge:
    """The same tensor as plain operations make it, if a fused head returned it."""
    outputs = op.write_out(edge[0]) if issubclass(op := op_of(edge[0]), FusedHead) else None
    return _torch.edge_of(outputs[edge[1]]) if outputs else edge


def _keep(node: Node, key: str, value: Any) -> None:
    """Until the node's own saved tensors are freed. A graph may outlive its pass, as in a running sum of losses."""
    metadata = node.metadata
    metadata[key] = value

    def release(*_: Any) -> None:
        if not _torch.keeps_graph():
            metadata.pop(key, None)

    node.register_hook(release)


def _in_chunks(
    head: Callable[[Tensor, Tensor], list[Tensor]], rows: Tensor, labels: Tensor, classes: int, size: int | None = None
) -> list[Tensor]:
    size = size or max(1, LOGITS_PER_CHUNK // classes)
    pieces = zip(rows.split(size), labels.split(size))
    results = [checkpoint(head, *piece, use_reentrant=False, preserve_rng_state=False) for piece in pieces]
    return [torch.cat(parts) for parts in zip(*results)]


class LinearCrossEntropy(
    FusedHead, names="GeneratedBackwardFor_torch_nn__linear_cross_entropy_batch_chunked_no_reduction_default.apply"
):
    """Its node saves detached tensors, so it is known only if the call came through `_by_rows`."""

    @staticmethod
    def plain(node: Node) -> list[Tensor] | None:
        if _OPERANDS not in node.metadata:
            return None
        rows, weight, labels, bias, class_weights, ignored, size = node.metadata[_OPERANDS]

        def head(rows: Tensor, labels: Tensor) -> list[Tensor]:
            log_p = widened(F.linear(rows, weight, bias)).log_softmax(1)
            weights = None if class_weights is None else class_weights.to(log_p.dtype)
            return [F.nll_loss(log_p, labels, weights, ignore_index=ignored, reduction="none").to(rows.dtype)]

        return _in_chunks(head, rows, labels, len(weight), size)


def _by_rows(
    function: Callable[..., Tensor], input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Tensor:
    """``function`` is `F.linear_cross_entropy`, which in chunks saves nothing but the batch's total gradients.

    So this asks it for each row's loss, notes the operands on that node, and adds the losses up itself.
    """
    reduction, class_weights = options.get("reduction", "mean"), options.get("weight")
    is_chunked = options.get("options") and not options.get("label_smoothing") and target.dtype == torch.int64
    is_known = is_chunked and input.dim() == linear_weight.dim() == 2 and reduction in ("mean", "sum", "none")
    # A checkpoint must save the same tensors when it recomputes, which it does unwatched.
    is_eager = not torch.compiler.is_compiling() and not runtime.is_transformed() and not runtime.saves_through_hooks()
    if not (is_known and is_eager and torch.is_grad_enabled()):
        return function(input, linear_weight, target, **options)
    losses = function(input, linear_weight, target, **{**options, "reduction": "none"})
    ignored = -100 if options.get("ignore_index") is None else options["ignore_index"]
    if losses.grad_fn is not None:
        operands = input, linear_weight, target, options.get("linear_bias"), class_weights, ignored
        _keep(losses.grad_fn, _OPERANDS, (*operands, options["options"].batch_chunk_size))
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if class_weights is not None:
        counts: Tensor = class_weights[target * (target != ignored)] * (target != ignored)
        return losses.sum() / counts.sum()
    return F.nll_loss(-widened(losses)[:, None], (target == ignored).long(), ignore_index=1).to(losses.dtype)


#: A loss has no hook, so `F.linear_cross_entropy` goes through `_by_rows` while anything watches.
watch_heads = Wrapping(F, "linear_cross_entropy", _by_rows).set_for


class ChunkedLogProbabilities(FusedHead, names="ChunkedLogProbFunction.apply"):
    """That of TRL's trainers. It returns the labels' log-probabilities and, if asked, the entropies."""

    @staticmethod
    def plain(node: Node) -> list[Tensor] | None:
        known = all(hasattr(node, name) for name in ("logit_scale", "temperature", "softcap", "compute_dtype", "vocab"))
        if not known or len(tensors := _torch.saved(node, "tensors")) != 13 or tensors[8:10] != (None, None):
            return None  # another release's, or over a part of the vocabulary
        rows, weight, bias, labels = tensors[:4]
        has_entropy = bool(_torch.layouts(node)[1].shape)
        if node.vocab < len(weight):
            weight = weight[: node.vocab]
            bias = None if bias is None else bias[: node.vocab]
        dtype = node.compute_dtype
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        transform = functools.partial(_transformed, node.logit_scale, node.softcap, node.temperature)

        def head(rows: Tensor, labels: Tensor) -> list[Tensor]:
            log_p = transform(F.linear(rows.to(dtype), weight, bias)).log_softmax(1)
            picked = -F.nll_loss(log_p, labels, reduction="none").float()
            return [picked, -(log_p.exp() * log_p).sum(1).float()] if has_entropy else [picked]

        return _in_chunks(head, rows, labels, node.vocab)


def _transformed(scale: float, cap: float | None, temperature: float, logits: Tensor) -> Tensor:
    logits = widened(logits) if scale == 1 else widened(logits) * scale
    logits = logits if cap is None else cap * (logits / cap).tanh()
    return logits if temperature == 1 else logits / temperature
