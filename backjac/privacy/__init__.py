"""Differentially private training of any model: sampling, clipping, noise and accounting."""

from backjac.privacy.training import PrivateTraining, Step

__all__ = ["PrivateTraining", "Step"]
