"""Sweeps over a grid of flags, the search for the best settings, and ranking runs."""
