"""The interface that every layer's derivative class implements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from backjac._fingerprint import Fingerprint
from backjac.blocks import Block, DenseBlock
from backjac.derivatives._stacks import arranged, memory_order
from backjac.derivatives.arguments import Argument, SavedCall, unsaved
from backjac.errors import ModifiedValueError, UnsupportedError

Product = Callable[..., Any]


def _checked(name: str, product: Product) -> Product:
    """Wrap the method ``name`` so that it refuses a stack of the wrong shape, and a call that is out of date."""

    parameter = name.removesuffix("_jac_mat_prod") if name.endswith("_jac_mat_prod") else None

    @functools.wraps(product)
    def checked(self: Derivatives, mat: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._call is not None:  # backjac made the stack, and need not make a tensor just to compare shapes with
            return product(self, mat, *args, **kwargs)
        like = self.parameter(parameter) if parameter else self.input if name == "jac_mat_prod" else self.output
        expected = like.shape
        if mat.dim() == 0 or mat.shape[1:] != expected:
            raise ValueError(
                f"{type(self).__name__}.{name} takes a stack of V vectors of shape {tuple(expected)}, "
                f"but got shape {tuple(mat.shape)}. For a single vector, pass vector[None]."
            )
        if self._fingerprint and not self._fingerprint.holds():
            raise ModifiedValueError(
                f"The input or a parameter was changed after this {type(self).__name__} was made, so its products "
                "would mix two calls. Call derivatives_of again."
            )
        return product(self, mat, *args, **kwargs)

    return checked


@functools.cache
def _block_method(cls: type, name: str) -> str | None:
    """``"<name>_block"`` if the class has it, or None if it lacks it or a subclass overrides the per-row product."""
    for base in cls.__mro__:
        if f"{name}_block" in vars(base):
            return f"{name}_block"
        if f"{name}_jac_t_mat_prod" in vars(base):
            break
    return None


class Derivatives:
    """Products with the Jacobians of one call ``output = module(input)``.

    Every product takes a stack of V vectors on axis 0, whose shape is checked for you.
    A subclass defines `jac_mat_prod` and `jac_t_mat_prod` and, for each parameter ``p`` of
    its layer, ``p_jac_mat_prod`` and either ``p_jac_t_mat_prod`` or, for the factored fast
    path, ``p_block``. The layer must treat the N rows on axis 0 of its input independently.

    Attributes:
        module: The layer, or any object with the attributes of it that the class reads.
        input: The tensor that the layer was called with.
        output: The tensor that the layer returned.
    """

    #: Whether the rules read the values of `input`, which an in-place layer overwrites.
    reads_input: ClassVar[bool] = True

    # A subclass declares its arguments likewise, and overrides these two where the node saves their values.
    input: Argument[Tensor] = unsaved("input")
    output: Argument[Tensor] = Argument(lambda call: call.blank(call.shape))
    _call: SavedCall | None = None
    _fingerprint: Fingerprint | None = None  # of the tensors that the user holds, and may change

    def __init__(self, module: Any, input: Tensor, output: Tensor) -> None:
        self.module, self.input, self.output = module, input, output
        self._cache: dict[Hashable, Tensor] = {}

    @classmethod
    def from_forward(cls, module: Any, x: Tensor, forward: Callable[[Tensor], Tensor]) -> Derivatives:
        """Bind to the new call ``forward(x)``. A random layer overrides this to keep what it draws."""
        return cls(module, x, forward(x))

    @classmethod
    def from_node(cls, call: SavedCall) -> Derivatives:
        """Bind to a call that autograd has recorded, as backjac does in a backward pass. `module` is then None."""
        bound = cls.__new__(cls)
        bound.module, bound._call, bound._cache = None, call, {}
        return bound

    def validate(self) -> None:
        """Raise if the rules do not hold for this call. `derivatives_of` calls this before it returns."""

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if not name.startswith(("_", "param_")) and name.endswith(("jac_mat_prod", "jac_t_mat_prod", "_block")):
                setattr(cls, name, _checked(name, member))

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        """``[V, *input.shape] -> [V, *output.shape]``: J v, with J = d output / d input."""
        raise self._missing("jac_mat_prod")

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        """``[V, *output.shape] -> [V, *input.shape]``: Jᵀ u."""
        raise self._missing("jac_t_mat_prod")

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        """``[V, *weight.shape] -> [V, *output.shape]``: J v, with J = d output / d weight."""
        raise self._missing("weight_jac_mat_prod")

    def weight_jac_t_mat_prod(self, mat: Tensor, sum_batch: bool = True) -> Tensor:
        """``[V, *output.shape] -> [V, *weight.shape]``: Jᵀ u; ``[V, N, *weight.shape]`` if not summed."""
        return self._from_factors("weight", mat, sum_batch)

    def bias_jac_mat_prod(self, mat: Tensor) -> Tensor:
        """``[V, *bias.shape] -> [V, *output.shape]``: J v, with J = d output / d bias."""
        raise self._missing("bias_jac_mat_prod")

    def bias_jac_t_mat_prod(self, mat: Tensor, sum_batch: bool = True) -> Tensor:
        """``[V, *output.shape] -> [V, *bias.shape]``: Jᵀ u; ``[V, N, *bias.shape]`` if not summed."""
        return self._from_factors("bias", mat, sum_batch)

    def parameter(self, name: str) -> Tensor:
        """The layer's parameter of that name."""
        value = getattr(self.module if self._call is None else self, name, None)
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"This layer has no {name}, so {type(self).__name__} has no product for one.")
        return value

    def param_jac_mat_prod(self, name: str, mat: Tensor) -> Tensor:
        """``<name>_jac_mat_prod``, for a parameter given by name."""
        if product := getattr(self, f"{name}_jac_mat_prod", None):
            return product(mat)  # type: ignore[no-any-return]
        raise self._missing(f"{name}_jac_mat_prod")

    def param_jac_t_mat_prod(self, name: str, mat: Tensor, sum_batch: bool = True) -> Tensor:
        """``<name>_jac_t_mat_prod``, for a parameter given by name."""
        if product := getattr(self, f"{name}_jac_t_mat_prod", None):
            return product(mat, sum_batch=sum_batch)  # type: ignore[no-any-return]
        return self._from_factors(name, mat, sum_batch)

    def param_block(self, name: str, mat: Tensor) -> Block:
        """The per-row products ``[V, N, *p.shape]`` as a block: factored, if the class knows how."""
        if method := _block_method(type(self), name):  # type: ignore[arg-type]
            return getattr(self, method)(mat)  # type: ignore[no-any-return]
        return DenseBlock(self.param_jac_t_mat_prod(name, mat, sum_batch=False))

    def _tangent(self, mats: Mapping[str, Tensor]) -> Tensor:
        """The sum of J v over the stacks in ``mats``, whose keys are "input" and the names of parameters.

        A class may fuse these products only when bound to a node. Otherwise a user's subclass may have overridden them.
        """
        terms = [
            self.jac_mat_prod(mat) if name == "input" else self.param_jac_mat_prod(name, mat)
            for name, mat in mats.items()
        ]
        return functools.reduce(torch.add, terms)

    def _cached(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """``compute()``, kept for later stacks unless it has a graph, which one backward pass would free."""
        key = (key, torch.is_grad_enabled())
        value = self._cache.get(key)
        if value is None:
            value = compute()
            if not (value.requires_grad and torch.is_grad_enabled()):
                self._cache[key] = value
        return value

    def _cached_like(self, mat: Tensor, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """`_cached`, laid out in memory as the vectors of ``mat`` are: mixed layouts defeat vectorisation."""
        order = memory_order(mat)
        return self._cached((key, order, mat.dtype), lambda: arranged(compute(), order))

    def _from_factors(self, name: str, mat: Tensor, sum_batch: bool) -> Tensor:
        dtype = torch.promote_types(mat.dtype, self.parameter(name).dtype)  # blocks work in at least float32
        if not hasattr(self, f"{name}_block"):
            raise self._missing(f"{name}_jac_t_mat_prod")
        block: Block = getattr(self, f"{name}_block")(mat)
        return (block.total() if sum_batch else block.dense()).to(dtype)

    def _missing(self, method: str) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} has no rule for {method}. Define that method on the class.")
