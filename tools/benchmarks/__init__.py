"""Speed, latency and memory benchmarks."""
