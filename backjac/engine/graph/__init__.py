"""The autograd graph as a linear map: its steps, and stacks of vectors carried through them in both directions."""
