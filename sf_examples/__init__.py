"""Short scripts to run or copy."""
