"""Comparing our model's outputs with those that Sample Factory gave for a run, in its expected.npz."""

import numpy as np
import torch

from sf_core.evaluation.players import agent_for_env
from sf_core.models.custom import CustomParts
from sf_core.settings.loading import load_settings
from sf_core.storage.checkpoints import find_agent, open_checkpoint


def largest_difference(run_dir, **flags):
    settings = load_settings({"train_dir": run_dir.parent, "experiment": run_dir.name, **flags}, "play")
    checkpoint = open_checkpoint(find_agent(settings.folder, "latest").path)
    return difference_of(*agent_for_env(settings, checkpoint, settings.config.run.env, CustomParts())[:2], run_dir)


def difference_of(model, spec, run_dir):
    expected = np.load(run_dir / "expected.npz")
    raw = {key.removeprefix("obs."): values for key, values in expected.items() if key.startswith("obs.")}
    steps = len(expected["value_head"])
    obs = spec.read(raw if len(raw) > 1 else raw["obs"], {}, (steps,))
    obs = {key: torch.from_numpy(values.copy())[:, None] for key, values in obs.items()}
    output = model(obs, torch.zeros(1, model.state_size), torch.zeros(steps, 1, dtype=torch.bool))
    ours = {"action_logits": output.actions.parameters, "value_head": output.values}
    return max(np.abs(values.numpy().ravel() - expected[key].ravel()).max() for key, values in ours.items())
