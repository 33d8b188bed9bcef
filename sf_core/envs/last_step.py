"""An agent's last action and reward, which a policy with memory reads beside its observation."""

from sf_core.envs.actions import ActionInput
from sf_core.envs.adapters import StepOutputs
from sf_core.envs.arrays import Array, Constants, Device, copied, set_rows, zeros
from sf_core.envs.spec import LAST_ACTION, LAST_REWARD, EnvSpec


class LastStep:
    """Writes the last action and reward of each agent in a batch to its inputs. Both are zero as an episode begins.

    An agent that waits for its turn keeps its action, and adds up the rewards that it gets meanwhile.
    """

    def __init__(self, spec: EnvSpec, first: StepOutputs, device: Device = None) -> None:
        self._spec = spec
        self._idle = first.idle
        self._as_input = [Constants(*kind.actions.as_input) if kind.reads_last_action else None for kind in spec.kinds]
        width = len(first.idle)
        self._kept = [
            {field.key: zeros((width, *field.shape), field.dtype, device) for field in kind.last_step_fields}
            for kind in spec.kinds
        ]

    def write(self, actions: Array, out: StepOutputs) -> None:
        """Complete `out`, the result of a step with `actions`, [agents, action columns]."""
        acted = ~self._idle
        ended = out.terminated | out.truncated
        for kind, (spec, kept) in enumerate(zip(self._spec.kinds, self._kept, strict=True)):
            if as_input := self._as_input[kind]:
                set_rows(kept[LAST_ACTION], acted, ActionInput(*as_input.like(actions))(actions))
            if spec.reads_last_reward:
                set_rows(kept[LAST_REWARD], acted, 0)
                kept[LAST_REWARD] += out.rewards[:, None]
            obs = self._spec.inputs_of(kind, out.obs)
            final_obs = self._spec.inputs_of(kind, out.final_obs)
            for key, values in kept.items():
                set_rows(final_obs[key], out.truncated, values)
                set_rows(values, ended, 0)
                obs[key][:] = values
        self._idle = copied(out.idle)
