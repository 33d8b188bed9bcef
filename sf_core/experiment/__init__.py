"""The run folder: its config, checkpoints, log and summaries."""
