"""How each flag gets its value, and what a run stores of that."""
