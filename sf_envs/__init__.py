"""Env families and their tuned defaults."""
