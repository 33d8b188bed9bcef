"""The other tools: their environments, the work that they are given, and the scripts that they run."""
