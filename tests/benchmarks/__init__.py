"""Benchmarks. Run them with `python -m tests.benchmarks`; docs/performance.md has the method."""
