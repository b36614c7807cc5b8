"""Public benchmarks, run through lm-evaluation-harness."""
