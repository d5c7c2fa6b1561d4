"""Six models at the sizes that people train on a GPU: ``python -m benchmarks.large``."""
