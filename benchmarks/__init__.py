"""Benchmarks. `python -m benchmarks` races the plugin against its rivals on real Ray."""
