"""The one state that a played or exported policy gives its caller: the RNN state, then any last action."""

import torch
from torch import Tensor

from sf_core.envs.actions import ActionInput
from sf_core.envs.spec import LAST_ACTION, LAST_REWARD
from sf_core.models.actor_critic import ActorCritic, Decision


def state_size(model: ActorCritic) -> int:
    spec = model.spec
    return model.state_size + (spec.actions.as_input.size if spec.reads_last_action else 0)


def act_from_state(
    model: ActorCritic, obs: dict[str, Tensor], state: Tensor, reward: Tensor | None, noise: Tensor | None
) -> Decision:
    """Choose actions as `ActorCritic.act` does, from a caller's `state`, [N, state size], and last `reward`, [N].

    A row of zeros begins an episode. Its reward is left out, since a vector env gives that of the episode before.
    """
    spec = model.spec
    if spec.reads_last_action:
        obs = obs | {LAST_ACTION: state[:, model.state_size :]}
    if spec.reads_last_reward and reward is not None:
        obs = obs | {LAST_REWARD: torch.where(state.abs().sum(1) > 0, reward, 0.0)[:, None]}
    starts = torch.zeros(state.shape[0], dtype=torch.bool, device=state.device)
    decision = model.act(obs, state[:, : model.state_size], starts, noise)
    if not spec.reads_last_action:
        return decision
    as_input = ActionInput(*(torch.from_numpy(each).to(state.device) for each in spec.actions.as_input))
    return decision._replace(state=torch.cat([decision.state, as_input(decision.actions)], 1))
