"""Speed targets. Run `python -m benchmarks` on an otherwise idle machine."""
