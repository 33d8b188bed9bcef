"""An agent's last action and reward, which a policy with memory reads beside its observation."""

import numpy as np

from sf_core.envs.adapters import StepOutputs
from sf_core.envs.spec import LAST_ACTION, LAST_REWARD, EnvSpec


class LastStep:
    """Writes the last action and reward of each agent in a batch to its inputs. Both are zero as an episode begins.

    An agent that waits for its turn keeps its action, and adds up the rewards that it gets meanwhile.
    """

    def __init__(self, spec: EnvSpec, first: StepOutputs) -> None:
        self._spec = spec
        self._idle = first.idle
        self._kept = [
            {field.key: np.zeros((len(first.idle), *field.shape), field.dtype) for field in kind.last_step_fields}
            for kind in spec.kinds
        ]

    def write(self, actions: np.ndarray, out: StepOutputs) -> None:
        """Complete `out`, the result of a step with `actions`, [agents, action columns]."""
        acted = ~self._idle[:, None]
        ended = out.terminated | out.truncated
        for kind, (spec, kept) in enumerate(zip(self._spec.kinds, self._kept, strict=True)):
            if spec.reads_last_action:
                np.copyto(kept[LAST_ACTION], spec.actions.as_input(actions), where=acted)
            if spec.reads_last_reward:
                kept[LAST_REWARD] = np.where(acted, 0, kept[LAST_REWARD]) + out.rewards[:, None]
            obs = self._spec.inputs_of(kind, out.obs)
            final_obs = self._spec.inputs_of(kind, out.final_obs)
            for key, values in kept.items():
                final_obs[key][out.truncated] = values[out.truncated]
                values[ended] = 0
                obs[key][:] = values
        self._idle = out.idle.copy()
