"""Scoring a policy over many episodes, during training or as the `eval` command."""
