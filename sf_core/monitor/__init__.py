"""What the user sees of a run: the live display, and the report of where the time went."""
