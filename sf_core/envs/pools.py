"""EnvPool support."""

import os
import warnings
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from sf_core.envs.context import env_context
from sf_core.envs.infos import LIFE_LOST
from sf_core.envs.vector_options import VectorOptions
from sf_core.errors import UsageError, did_you_mean
from sf_core.extras import require_extra

DEFAULT_SIZE = 64
UNLIKE_SINGLE = "unlike_single"  # in a pool's metadata: whether it observes other values than Gymnasium's env


class Pool(VectorEnv):
    """An EnvPool pool as a Gymnasium vector env. It is seeded when it is built, not by `reset`."""

    def __init__(self, env_id: str, options: VectorOptions, arguments: dict[str, Any]) -> None:
        require_extra("envpool", "envpool", "--envpool")
        import envpool

        if env_id not in (known := envpool.list_all_envs()):
            raise UsageError(f"EnvPool has no {env_id}. {did_you_mean(env_id, known, 'Leave out --envpool.')}")
        observes_contacts = env_id.startswith("Humanoid") or arguments.get("use_contact_force")
        if options.envpool_contact_forces and observes_contacts:
            has_option = hasattr(envpool.make_spec(env_id).config, "post_constraint")
            arguments = {"post_constraint": True} | arguments if has_option else arguments
        self.num_envs = options.env_agents or DEFAULT_SIZE
        self._pool = envpool.make_gymnasium(
            env_id,
            num_envs=self.num_envs,
            num_threads=options.envpool_num_threads
            or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0),
            thread_affinity_offset=options.envpool_thread_affinity_offset,
            seed=env_context().seed % (2**31 - self.num_envs),  # its envs use consecutive seeds from this one
            **arguments,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool's own bounds, which users cannot change
            self.single_observation_space = self._pool.observation_space
            self.single_action_space = self._pool.action_space
        lacks_contacts = bool(observes_contacts and not arguments.get("post_constraint"))
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, UNLIKE_SINGLE: lacks_contacts}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self._pool.reset()
        self._lives = info.get("lives")
        return observation, {}

    def step(self, actions: Any) -> Any:
        *results, info = self._pool.step(actions)
        before, self._lives = self._lives, info.get("lives")
        return *results, {} if before is None else {LIFE_LOST: info["lives"] < before}

    def close_extras(self, **arguments: Any) -> None:
        if hasattr(self, "_pool"):  # Gymnasium 1.1 closes even an env whose constructor raised
            self._pool.close()
