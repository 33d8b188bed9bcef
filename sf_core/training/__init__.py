"""The runner, which supervises a training run and keeps its metrics."""
