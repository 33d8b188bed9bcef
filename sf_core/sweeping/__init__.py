"""Sweeps: planning a grid of runs, running them locally or on Slurm, and ranking the results."""
