"""The kinds of step that are no operation of PyTorch's. All kinds have their rules in `table`."""

TARGET = "Target"  #: stands for a tensor that derivatives are wanted for
REBUILT = "Rebuilt"  #: stands for a fused operation that was written out again in plain ones
REGISTERED_CALL = "RegisteredCall.apply"  #: stands for a whole call of a layer that the user registered
