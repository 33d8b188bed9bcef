"""Starting a training run: its settings are checked, and its workers and listeners are built and connected."""
