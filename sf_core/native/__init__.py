"""The native path: acting and PPO's update for small MLPs, each as one call into C. PyTorch is its reference."""
