"""One operation on each tensor of a list, in a single call. They take what the methods of a tensor take."""

from backjac._torch.support import private

add_ = private("torch._foreach_add_")
clamp_max_ = private("torch._foreach_clamp_max_")
clamp_min = private("torch._foreach_clamp_min")
clamp_min_ = private("torch._foreach_clamp_min_")
copy_ = private("torch._foreach_copy_")
div = private("torch._foreach_div")
div_ = private("torch._foreach_div_")
lerp = private("torch._foreach_lerp")
mul = private("torch._foreach_mul")
mul_ = private("torch._foreach_mul_")
norm = private("torch._foreach_norm")
trunc = private("torch._foreach_trunc")
