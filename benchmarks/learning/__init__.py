"""Benchmarks of scores, and of the time that a good agent takes."""
