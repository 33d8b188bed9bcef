"""Collecting experience: rollout buffers, env stepping and inference."""
