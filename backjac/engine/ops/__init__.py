"""The operations. All that the engine knows of one is its class, a subclass of `Op`, in the file of its family.

No code outside this package knows an operation by its name. It asks the class, or asks which family that belongs to.
"""

# ruff: noqa: F401

from collections.abc import Collection

from backjac.engine.ops import sums
from backjac.engine.ops.along import Mean, Norm, Reduction, Sum, Unique
from backjac.engine.ops.attention import Attention
from backjac.engine.ops.entrywise import (
    Add,
    Copy,
    Entrywise,
    Log,
    Negation,
    Power,
    Product,
    Quotient,
    SignedSum,
    is_square,
)
from backjac.engine.ops.heads import (
    FUSED_LOSS_REMEDY,
    NORMALIZERS,
    FusedHead,
    down_to_product,
    is_recomputed_head,
    through_fused_head,
    watch_heads,
)
from backjac.engine.ops.images import MaxPool
from backjac.engine.ops.indexing import EmbeddingBag, Indexed, Overwrite, Read, Take, Write
from backjac.engine.ops.layer import INPUT, Layer, Layered, bind, choose_operation
from backjac.engine.ops.losses import ClosedForm, EntrywiseLoss, FusedCtcLoss, NllLoss
from backjac.engine.ops.normalization import BatchNorm
from backjac.engine.ops.op import OPS, Axis, ByRows, Fused, NoAxis, Op, StepLike, is_complex, op_of
from backjac.engine.ops.products import Distances, LogDeterminant, MatrixProduct
from backjac.engine.ops.recurrent import Recurrent
from backjac.engine.ops.registered import Registered
from backjac.engine.ops.softmax import LogSoftmax, Logsumexp, Softmax, normalized_by
from backjac.engine.ops.stacks import Stacks, unbroadcast
from backjac.engine.ops.stand_ins import Missing, Rebuilt, Refused, Target
from backjac.engine.ops.views import Cast, Chunks, Clone, Join, MatrixTranspose, Part, Stack, Unbind


def op_of_operator(name: str, arguments: Collection[str], is_pointwise: bool) -> type[Op]:
    """The class for an ATen operator, such as "_log_softmax". Without an entry, its tag or ``dim`` gives its family."""
    spelling = name.replace("_", "")
    op = OPS.get(name.strip("_")) or next((op for kind, op in OPS.items() if kind.lower() == spelling.lower()), None)
    return op or (Entrywise if is_pointwise else Reduction if "dim" in arguments else Op)
