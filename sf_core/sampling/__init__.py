"""Collecting experience: trajectory slots, rollouts and inference."""
