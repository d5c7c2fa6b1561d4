"""What backjac relies on in PyTorch's private interface. On a new release of torch, read these failures first."""
