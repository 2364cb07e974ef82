"""Speed benchmarks against peer libraries (`python -m benchmarks`), and scripts that check accuracy and the GPU."""
