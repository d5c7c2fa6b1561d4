"""One operation on each tensor of a list, in a single call. They take what the methods of a tensor take."""

from backjac._torch.support import private

abs = private("torch._foreach_abs")
add_ = private("torch._foreach_add_")
clamp_min = private("torch._foreach_clamp_min")
clamp_min_ = private("torch._foreach_clamp_min_")
copy_ = private("torch._foreach_copy_")
div = private("torch._foreach_div")
lerp = private("torch._foreach_lerp")
maximum_ = private("torch._foreach_maximum_")
mul = private("torch._foreach_mul")
mul_ = private("torch._foreach_mul_")
norm = private("torch._foreach_norm")
trunc_ = private("torch._foreach_trunc_")
