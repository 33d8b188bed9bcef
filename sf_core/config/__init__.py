"""Typed settings, and how flags, saved runs and defaults combine into them."""
