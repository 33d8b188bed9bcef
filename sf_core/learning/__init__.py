"""Learning from experience: batching, the PPO update and weight publishing."""
