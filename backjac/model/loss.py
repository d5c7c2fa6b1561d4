"""A user's loss on a batch, as a function of the chosen parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from backjac import _progress
from backjac._owners import Owners
from backjac._ranks import Ranks
from backjac._shards import Gathering, own_shards
from backjac._torch import fsdp
from backjac._torch.runtime import own_tensors
from backjac._trees import map_tensors
from backjac.engine import Objective
from backjac.errors import BatchError, ModifiedValueError
from backjac.model.batches import Data, TwoDicts, batches_of, split
from backjac.model.calls import Model, moved_to, require_repeatable
from backjac.model.forward import Forward
from backjac.model.own_losses import own_scales
from backjac.model.parameters import Params
from backjac.model.reduction import LossReduction, Stated
from backjac.model.snapshot import Parts
from backjac.model.tables import Table, collated, is_table, naming_missing_labels


class Options(TypedDict, total=False):
    """The keywords that operators and influence scores take; see `backjac.operators.GGN`."""

    reduction: Stated
    check_deterministic: bool
    progress: bool | None
    group: dist.ProcessGroup | None


class Loss:
    """``lossfunc(model(x), y)`` as a function of ``parameters``, which are kept by name. It takes the `Options`.

    Attributes:
        parameters: Under FSDP these are the graph's leaves. Reading their values outside `whole` crashes the process.
        functions: The user's code that the result depends on.
        ranks: Those of ``group``, or of a model under `DistributedDataParallel` or FSDP.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        params: Params,
        *,
        reduction: Stated = None,
        check_deterministic: bool = True,
        progress: bool | None = None,
        group: dist.ProcessGroup | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(
                f"There is no argument '{next(iter(unknown))}'. The further options are "
                f"{', '.join(Options.__annotations__)}. An operator takes a damping in solve and its other methods."
            )
        if isinstance(model, DistributedDataParallel):
            group, model = group or model.process_group, model.module
        self.model, self.checks, self.progress = Model(model, lossfunc), check_deterministic, progress
        self.functions: list[Any] = [model, lossfunc]
        self._gathering = Gathering.of(self.model.roots)
        leaves = dict(fsdp.sharded_parameters(self.model.roots).values())
        self._sharded = {leaf: sharded for sharded, leaf in leaves.items()}
        with self.whole():
            self.parameters = self.model.parameters(params, leaves)
            own = set(self.model.module.parameters()) if self.model.module is not None else set()
            self.devices = self.model.devices(self.parameters.values())
        for name, parameter in self.parameters.items():
            if own and parameter not in own:
                raise ValueError(f"Item {name} of params is no parameter of the model. Pass those of its parameters().")
            if not (parameter.requires_grad and parameter.is_leaf and parameter.is_floating_point()):
                raise ValueError(
                    f"Parameter '{name}' is frozen, complex or computed from others. Unfreeze it with "
                    "requires_grad_(), or leave it out of params."
                )
        self.device = self.devices[0]
        self.ranks = self._gathering.ranks(group) if self._gathering else Ranks(group, self.device)
        self._stated, self._registered = reduction, set[int]()
        self.reduction = LossReduction(self.model, reduction)
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def whole(self) -> contextlib.AbstractContextManager[None]:
        """Under FSDP, the model runs and ``parameters`` have values only in this block, which all ranks must enter."""
        return self._gathering.whole() if self._gathering else contextlib.nullcontext()

    def owners(self, size_of: Callable[[Tensor], int]) -> Owners:
        """For what is computed from ``parameters``. Under FSDP each rank gets an equal share of it."""
        with self.whole():
            owners = Owners(self.ranks, self.model.modules()) if self._gathering else Owners()
        chosen = set(self.parameters.values())
        owners.add(self.parameters.values(), lambda parameter: size_of(parameter) if parameter in chosen else 0)
        return owners

    def precision(self) -> torch.autocast:
        """Autocast as it was at first. Its cache would keep casts of parameters that have changed since."""
        return torch.autocast(*self._autocast, cache_enabled=False)

    def batches(self, data: Data) -> Iterable[Any]:
        """As `batches_of`, and those of a Hugging Face dataset."""
        return Table(data, self.model) if is_table(data) else batches_of(data)

    def forward(self, batch: Any) -> Forward:
        """Call it within `whole`, `Model.untouched` and `precision`."""
        x, y = split(moved_to(self.devices, collated(batch, self.model)))
        with self.model.recording():
            inputs, targets = map_tensors(Tensor.clone, (x, y))  # the first layer, or the loss, may work in place
            output = self.model(inputs)
            with naming_missing_labels(x, y):
                loss = self.model.loss(output, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"lossfunc(model(x), y) must be one number, but is {found}. Reduce it by a sum or a mean.")
        if not loss.requires_grad:
            raise ValueError(
                "The loss has no autograd graph. Leave torch.inference_mode, and do not detach the output."
            )
        objective = Objective.of(loss)
        objective.parameters = self.parameters
        if objective.is_empty:
            raise BatchError("A batch is empty, so it has no curvature. Leave out empty batches.")
        if isinstance(batch, TwoDicts) and self.model.accepts((), y):
            self._require_targets(output)
        return Forward(x, y, output, loss, objective)

    def check_deterministic(self, batch: Forward) -> None:
        """Run the batch again, as for `forward`, and refuse a model that gives other outputs."""

        def rerun() -> Any:
            again = self.forward((batch.x, batch.y))
            return again.output, again.loss

        if self.checks:
            require_repeatable((batch.output, batch.loss), rerun, self.devices)

    def own_scales(self, batch: Forward) -> Tensor | None:
        """``[N]``: each sample's own loss over its share of the batch's. None for a sum."""
        return own_scales(self.model, self.reduction, batch)

    def forget_reduction(self) -> None:
        """Find it out anew, since the loss may have changed."""
        self.reduction = LossReduction(self.model, self._stated)

    def parts(self, others: Sequence[Tensor] = ()) -> Parts:
        """For a `Snapshot` of the modules, their tensors, the `functions` and some ``others``."""
        modules, chosen = self.model.modules(), list(self.parameters.values())
        tensors = own_tensors(modules)
        if self._sharded:
            chosen, tensors, others = ([self._sharded.get(t, t) for t in each] for each in (chosen, tensors, others))
        held = set(map(id, tensors))
        if not self._registered <= held or not all(p.requires_grad for p in chosen):
            raise ModifiedValueError("A parameter of this operator was replaced or frozen. Build a new operator.")
        self._registered = held.intersection(map(id, chosen))
        tensors = [*tensors, *(p for p in chosen if id(p) not in held), *others]
        return Parts(modules, own_shards(tensors) if self._sharded else tensors, self.functions)

    def shown(self, items: Iterable[Any], description: str | None) -> Iterable[Any]:
        """With a line of progress on the first rank, if there is a description."""
        return _progress.progress(items, bool(description) and not self.ranks.rank and self.progress, description or "")

    def _require_targets(self, output: Any) -> None:
        """Two dicts that both fit the model may be two batches, and the second must not be dropped in silence."""
        with contextlib.suppress(TypeError, AttributeError):  # what comes of reading None as a dict
            self.model.loss(output, None)
            raise ValueError(
                "Two dicts were taken for (x, y), but lossfunc does not read y. If they are two batches, pass "
                "[(first, None), (second, None)]. If not, pass (x, None)."
            )
