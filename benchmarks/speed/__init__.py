"""Benchmarks of frames per second."""
