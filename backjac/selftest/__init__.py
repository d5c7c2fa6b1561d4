"""``python -m backjac.selftest``: check the main quantities against plain autograd, on this device and this torch."""
