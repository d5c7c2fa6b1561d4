"""Second-order optimizers, as subclasses of `torch.optim.Optimizer`."""

from backjac.optim._base import SkippedStepWarning

__all__ = ["SkippedStepWarning"]
