"""Benchmarks, their baselines and their shared code."""
