"""Speed, memory and agreement with other libraries. Run each with ``python -m benchmarks.<name>``."""
