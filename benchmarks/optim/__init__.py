"""The optimizers against their targets: ``python -m benchmarks.optim --help``."""
