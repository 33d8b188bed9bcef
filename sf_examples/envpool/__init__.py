"""Sample Factory's names for its EnvPool scripts."""
