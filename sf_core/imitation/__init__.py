"""Learning from demonstrations: reading and writing them, and behaviour cloning."""
