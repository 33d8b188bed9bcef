"""Hyperparameter search: Optuna proposes settings, which run on the back ends of `sweeping`."""
