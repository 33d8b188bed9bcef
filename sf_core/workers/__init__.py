"""The workers of a training run: rollout, inference and learner."""
