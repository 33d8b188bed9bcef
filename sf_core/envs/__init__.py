"""The env contract: finding an env, reading its spaces, stepping it as a batch of slots."""
