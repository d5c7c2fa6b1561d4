"""What backjac raises and warns. Each message gives the cause and the remedy."""


class BackjacError(RuntimeError):
    """A quantity was refused because backjac could not promise the right answer."""


class CoupledSamplesError(BackjacError):
    """The quantity needs independent samples, but the model or the loss mixes them."""


class NotExtendedError(BackjacError):
    """A backward pass under `extract` met no output of an extended model."""


class BatchError(BackjacError, ValueError):
    """The batch is empty, or its size or sample axis is inconsistent."""


class SubsamplingError(BackjacError, IndexError, ValueError):
    """A subsampling index lies outside the batch."""


class UnattributableError(BackjacError):
    """A term of the loss reaches a parameter past the model's outputs, and its samples or its curvature are unknown."""


class UnsupportedError(BackjacError, NotImplementedError):
    """The quantity is not defined for, or cannot be computed on, this model, loss or dtype."""


class UnusedInputError(BackjacError, ValueError):
    """A derivative was asked for with respect to a tensor that the output does not depend on."""


class ModifiedValueError(BackjacError):
    """A value that a derivative needs was changed in place, or freed, after the forward pass."""


class IndefiniteLossError(BackjacError):
    """The quantity needs a real square root of a loss Hessian that has negative eigenvalues."""


class NonFiniteError(BackjacError):
    """A NaN or an infinity could have crossed from one sample into the results of another."""


class NondeterminismError(BackjacError):
    """The model or the data differ from one pass to the next, so they define no single matrix."""


class MemoryLimitError(BackjacError, MemoryError):
    """A result would not fit in memory. Raised before anything is allocated."""


class SlowPathWarning(UserWarning):
    """A result is computed in a way that is right but slow, such as one sample at a time."""


class ConvergenceWarning(UserWarning):
    """An iterative solver stopped short of its tolerance, and returned its best iterate."""
