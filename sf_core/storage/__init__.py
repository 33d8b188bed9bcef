"""The run folder: its config, checkpoints, curves and log."""
