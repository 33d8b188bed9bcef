"""Sample Factory's names for its scripts, so that a saved command line runs as it is."""
