"""Training one policy on several ranks, under torchrun."""
