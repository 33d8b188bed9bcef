"""Population-based training, self-play and Elo ratings."""
