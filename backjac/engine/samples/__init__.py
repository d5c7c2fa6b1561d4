"""Which entries of each tensor belong to which sample, and the sweep that keeps samples apart."""
