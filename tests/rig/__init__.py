"""Real agent servers, a scripted model and a fault proxy, for live tests and benchmarks."""
