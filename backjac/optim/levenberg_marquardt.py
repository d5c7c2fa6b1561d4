"""Nonlinear least squares, for a residual that any closure computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._checks import check_choice, check_range
from backjac._torch.compiler import eagerly
from backjac.blocks.algebra import wide_dtype
from backjac.engine import without_autocast
from backjac.errors import ModifiedValueError, NondeterminismError, UnsupportedError
from backjac.linalg import norm
from backjac.model import Rerun
from backjac.optim._base import SecondOrderOptimizer
from backjac.optim._damped import DampedSystem, ParameterSpace, SampleSpace
from backjac.optim._marquardt import Outcome, Search, half_square
from backjac.optim._ranks import Ranks, ranks_among
from backjac.optim._residual_jacobian import ResidualJacobian
from backjac.optim._tensors import all_finite, flatten
from backjac.optim._trials import NOT_REPEATABLE, Trials

_ByParameter = dict[Tensor, Tensor]

_SCALE_MEMORY = 0.8  # the most that a scale shrinks in one step, unless its column all but vanishes
_BLANK_LOG: dict[str, Any] = {"accepted": False, "converged": False, "rejections": 0}
_BLANK_LOG |= dict.fromkeys(["loss", "reduction_ratio", "space"])


class LevenbergMarquardt(SecondOrderOptimizer):
    """Minimises the loss ``‖r‖² / 2`` of a residual r by damped Gauss-Newton steps.

    A step solves ``(JᵀJ + damping D²) s = -Jᵀr``, in parameter space or in sample space, whichever is smaller. D holds
    the norms of J's columns, so the units of the residual and of the parameters do not matter. The linear algebra is
    in float64. ``.grad`` is neither read nor written.

    Args:
        params: Tensors, or groups with their own ``lr``.
        lr: The fraction of each step that is tried. A group with a lower ``lr`` than others is damped that much
            more, and one with 0 stays fixed.
        damping: The initial damping, which then adapts.
        scaling: Whether each ``"entry"`` has its own scale in D, or each ``"tensor"``, as always in sample space.
            ``"auto"`` is ``"tensor"`` if any parameter is a matrix, as in a network. With ``"none"``, D is 1.
    """

    _FORMAT = "LevenbergMarquardt"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        *,
        damping: float = 1e-2,
        scaling: Literal["auto", "entry", "tensor", "none"] = "auto",
    ) -> None:
        check_range("damping", damping, closed="neither")
        check_choice("scaling", scaling, ("auto", "entry", "tensor", "none"))
        options = {"damping": damping, "scaling": scaling}
        super().__init__(params, {"lr": lr}, options, {"promise": math.inf, **_BLANK_LOG})

    @property
    def converged(self) -> bool:
        """Whether the latest call of `step` found that no progress is possible, to within rounding."""
        return bool(self._shared["converged"])

    @property
    def loss(self) -> float | None:
        """The loss after the latest call of `step`."""
        return self._shared["loss"]  # type: ignore[no-any-return]

    @property
    def reduction_ratio(self) -> float | None:
        """The actual over the predicted decrease of the loss, in the latest step's last trial."""
        return self._shared["reduction_ratio"]  # type: ignore[no-any-return]

    @property
    def rejections(self) -> int:
        """How often the latest step had to raise the damping."""
        return int(self._shared["rejections"])

    @property
    def space(self) -> Literal["parameter", "sample"] | None:
        """Where the latest step solved its system."""
        return self._shared["space"]  # type: ignore[no-any-return]

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:  # type: ignore[override]
        """Raise the damping until a trial is accepted or no progress is possible.

        Args:
            closure: Returns the residual, a real or complex tensor of any shape, and does not call ``backward``. It
                is called several times, with the same random numbers; only the first call leaves its mark on buffers.

        Returns:
            The loss before the step. See `loss` for the one after it.
        """
        if closure is None:
            raise TypeError("LevenbergMarquardt.step needs a closure that returns the residual tensor.")
        closure = eagerly(closure)
        replay = Rerun(nn.Module(), self._parameters())
        with replay.noticing(), torch.enable_grad():
            output = _real(closure())
        residual = output.detach().flatten().to(torch.float64, copy=True)
        loss = half_square(residual)
        if ranks := ranks_among(replay.modules, self._parameters()):
            _require_one_problem(ranks, loss)
        self._shared.update(_BLANK_LOG, loss=loss)
        groups = self.param_groups
        rates = {p: float(g["lr"]) for g in groups for p in g["params"] if g["lr"] and p.requires_grad and p.numel()}
        if not math.isfinite(loss):
            self._warn("the residual, or its square, is not finite. Check the data and the starting point.")
        elif rates:
            self._descend(Trials(lambda: _real(closure()), list(rates), replay), rates, output, residual)
        return residual.new_tensor(loss, dtype=wide_dtype(output.dtype))

    def _check_group(self, group: dict[str, Any]) -> None:
        check_range("lr", group["lr"], 0, 2)
        super()._check_group(group)

    def _check_parameter(self, parameter: Tensor) -> None:
        super()._check_parameter(parameter)
        if not parameter.is_floating_point():
            raise ValueError("LevenbergMarquardt needs real floating-point parameters. Store complex ones as real.")

    def _descend(self, trials: Trials, rates: dict[Tensor, float], output: Tensor, residual: Tensor) -> None:
        parameters = list(rates)
        with torch.no_grad(), without_autocast():
            jacobian = _jacobian(output, parameters)
            system, norms, scales = self._system(jacobian, rates)
        if not all_finite([system.gram, *scales.values()]):
            self._warn("the Jacobian is not finite. Look for a root, a power or a norm at zero, or for a masked NaN.")
            return

        def evaluate(step: Tensor) -> Tensor | None:
            moved = trials.evaluate(step * system.weights)
            if moved is not None and moved.shape != output.shape:
                raise ValueError(
                    f"The residual had shape {list(output.shape)}, and {list(moved.shape)} in a trial of the same "
                    "step. Choose the batch outside the closure, and set unwanted entries to zero."
                )
            return None if moved is None else moved.flatten().double()

        size, magnitude = (
            norm(flatten([p.detach().flatten().to(residual) * factors[p] for p in parameters], residual))
            for factors in (scales, norms)
        )
        search = Search(system, residual, evaluate, max(rates.values()), size, magnitude, jacobian.eps)
        outcome = search.run(self.damping, self._shared["promise"])
        if outcome is None:
            self._warn("no damping gave a system that could be solved and a finite trial. Check the closure's values.")
            return
        if outcome.step is None and not search.is_repeatable():
            raise NondeterminismError(NOT_REPEATABLE)
        if outcome.step is not None:
            trials.take(outcome.step * system.weights)
            for parameter, scale in scales.items():
                self.state[parameter]["scale"] = scale.to(parameter.device)
        self._record(outcome, "parameter" if isinstance(system, ParameterSpace) else "sample")

    def _system(
        self, jacobian: ResidualJacobian, rates: dict[Tensor, float]
    ) -> tuple[DampedSystem, _ByParameter, _ByParameter]:
        """Return the damped system in scaled parameters, and by parameter the norms of J's columns and the scales D."""
        parameters, fastest, scaling = list(rates), max(rates.values()), self._shared["scaling"]
        if scaling == "auto":  # in a network, a scale of its own would let a saturated unit run away
            scaling = "tensor" if any(parameter.dim() > 1 for parameter in parameters) else "entry"
        measured: _ByParameter = {}
        scales: _ByParameter = {}

        def weigh(index: int, norms: Tensor) -> Tensor:
            parameter, count = parameters[index], len(norms)
            measured[parameter] = norms
            if scaling == "none":
                norms = norms.new_ones(1)
            elif scaling == "tensor":
                norms = norms.square().mean(0, keepdim=True).sqrt()
            # A column that shrinks must not set its parameter loose at once (Moré, 1978), nor hold it back for ever.
            earlier = self.state[parameter].get("scale", norms).to(norms)
            earlier = earlier if len(earlier) <= count else earlier.amax()
            scale: Tensor = (_SCALE_MEMORY * earlier).clamp(norms, norms * jacobian.eps ** (-1 / 3))
            scales[parameter] = scale
            return scale.where(scale > 0, math.inf).reciprocal().expand(count) * math.sqrt(rates[parameter] / fastest)

        rows, columns = jacobian.shape
        return (ParameterSpace if columns <= rows else SampleSpace)(jacobian, weigh), measured, scales

    def _record(self, outcome: Outcome, space: str) -> None:
        accepted = outcome.step is not None
        if accepted:
            self._shared.update(steps=self.steps + 1, damping=outcome.damping, promise=outcome.promise)
        self._shared.update(accepted=accepted, converged=not accepted, loss=outcome.loss, space=space)
        self._shared.update(reduction_ratio=outcome.ratio, rejections=outcome.rejections)


def _real(residual: Any) -> Tensor:
    """Check that the closure's result is a residual, and return it, with complex entries as pairs of reals."""
    if not isinstance(residual, Tensor):
        raise TypeError(
            f"The closure must return the residual as one tensor, not a {type(residual).__name__}. Join several with "
            "torch.cat([part.flatten() for part in parts])."
        )
    if not residual.numel():
        raise ValueError("The residual is empty, so there is nothing to fit. Skip empty batches.")
    return torch.view_as_real(residual.resolve_conj()) if residual.is_complex() else residual


def _jacobian(residual: Tensor, parameters: list[Tensor]) -> ResidualJacobian:
    try:
        jacobian = ResidualJacobian(residual, parameters)
    except ModifiedValueError as error:
        raise ModifiedValueError(
            "The residual's graph was freed or overwritten. The closure must return the residual, not a loss, must "
            "not call backward, and needs create_graph=True where it takes derivatives. Failing that, look for an "
            "in-place operation, which the error above names."
        ) from error
    if not jacobian.is_connected:
        raise ValueError(
            "The residual was not computed from any of the parameters. Do not detach it, and pass "
            "create_graph=True where it takes derivatives."
        )
    return jacobian


def _require_one_problem(ranks: Ranks, loss: float) -> None:
    losses = [each if math.isfinite(each) else math.inf for each in ranks.gather(loss)]
    if not math.isclose(min(losses), max(losses), rel_tol=1e-6):
        raise UnsupportedError(
            f"The ranks of DistributedDataParallel have different residuals, with losses from {min(losses):g} to "
            f"{max(losses):g}, and LevenbergMarquardt would let their parameters drift apart. Give each all the data, "
            "or use HessianFree."
        )
