"""Train rsl_rl's PPO on the drones, as JSON describes, and print the result as JSON.

`speed/simulators.py` runs this in that library's virtual environment, and the GPU's benchmark where it is installed.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import psutil
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

DRONES = runpy.run_path(str(Path(__file__).parents[1] / "gpu" / "drones.py"))
ROLLOUT = 24  # It has no default. This is what its manual's example and mjlab use.


class Drones(DRONES["Drones"]):
    def get_observations(self) -> TensorDict:
        return TensorDict(super().get_observations(), batch_size=[self.num_envs])


def main(seed: int, copies: int, device: str, layers: list[int] | None, updates: int, score_every: int) -> None:
    """Every setting but `layers` is at its default. The time that scoring takes is not counted."""
    torch.manual_seed(seed)
    torch.backends.cuda.matmul.allow_tf32 = True  # Isaac Lab's and mjlab's scripts do this for it.
    model = {"class_name": "MLPModel"} | ({"hidden_dims": layers} if layers else {})
    config = {
        "num_steps_per_env": ROLLOUT,
        "save_interval": updates,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }
    runner = OnPolicyRunner(Drones(copies, device), config, None, device)
    began = psutil.Process().create_time()
    points = []
    for done in range(0, updates, every := score_every or 1):
        runner.learn(every, init_at_random_ep_len=not done)
        if device != "cpu":
            torch.cuda.synchronize()
        paused = time.time()
        points.append({"steps": (done + every) * ROLLOUT * copies, "seconds": paused - began})
        if score_every:
            points[-1]["score"] = DRONES["score"](runner.get_inference_policy(device), Drones, device)
            began += time.time() - paused
    print(json.dumps({"points": points}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
