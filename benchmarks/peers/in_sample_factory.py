"""Asks Sample Factory, through its public names, what migration.py compares with. It runs in that tool's environment.

in_sample_factory.py outputs RUN        writes RUN/expected.npz: 12 observations, and what the model gives for them
in_sample_factory.py score RUN COUNT    prints the mean reward of its own enjoy, with any flags that follow
in_sample_factory.py frames ENV FILE    plays random actions, and writes every step to FILE
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from sample_factory.algo.utils.make_env import make_env_func_batched
from sample_factory.cfg.arguments import load_from_checkpoint, parse_full_cfg, parse_sf_args
from sample_factory.enjoy import enjoy
from sample_factory.envs.create_env import create_env
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.model.model_utils import get_rnn_size
from sample_factory.utils.attr_dict import AttrDict
from sf_examples.vizdoom.doom.doom_params import add_doom_env_args, doom_override_defaults

from sf_examples.mujoco.train_mujoco import register_mujoco_components
from sf_examples.vizdoom.train_vizdoom import register_vizdoom_components

PLACE = AttrDict(worker_index=0, vector_index=0, env_id=0)
ENGINE_SEEDS = (1, 2, 3)


def parse(env, *flags):
    arguments = [f"--env={env}", "--device=cpu", *flags]
    parser, _ = parse_sf_args(arguments, evaluation=True)
    if env.startswith("doom"):
        register_vizdoom_components()
        add_doom_env_args(parser)
        doom_override_defaults(parser)
        parser.set_defaults(record_to=None)
    else:
        register_mujoco_components()
    return parse_full_cfg(parser, arguments)


def parse_run(run, *flags):
    env = json.loads((run / "config.json").read_text())["env"]
    return parse(env, f"--train_dir={run.parent}", f"--experiment={run.name}", *flags)


@torch.no_grad()
def outputs(run):
    run = Path(run)
    cfg = load_from_checkpoint(parse_run(run))
    env = make_env_func_batched(cfg, env_config=PLACE)
    model = create_actor_critic(cfg, env.observation_space, env.action_space).eval()
    model.load_state_dict(torch.load(max(run.glob("checkpoint_p0/checkpoint_*")))["model"])
    (obs, _), state, steps = env.reset(), torch.zeros(1, get_rnn_size(cfg)), []
    for _ in range(12):
        raw = {f"obs.{key}": value.clone() for key, value in obs.items()}
        result = model(model.normalize_obs({key: value.clone().float() for key, value in obs.items()}), state)
        steps.append(raw | {"action_logits": result["action_logits"], "value_head": result["values"].view(1)})
        state, actions = result["new_rnn_states"], result["actions"]
        obs = env.step((actions.long() if cfg.env.startswith("doom") else actions).numpy())[0]
    env.close()
    np.savez_compressed(run / "expected.npz", **{key: torch.cat([step[key] for step in steps]) for key in steps[0]})


def score(run, episodes, *flags):
    # Not --fps=0: its Doom engine would then play on in real time while the agent thinks, which lowers the score.
    print(enjoy(parse_run(Path(run), "--no_render", "--fps=1000", f"--max_num_episodes={episodes}", *flags))[1])


def frames(name, file):
    env, steps = create_env(name, parse(name), PLACE), []

    def note(seed, action, obs, reward=0.0, terminated=False, truncated=False, info=None):
        objective, obs = (info or {}).get("true_objective", np.nan), obs if isinstance(obs, dict) else {"obs": obs}
        step = {"seed": seed, "action": action, "reward": reward, "done": terminated or truncated}
        steps.append(step | {"objective": objective} | {key: value.copy() for key, value in obs.items()})

    env.action_space.seed(0)
    env.reset()
    game = env.unwrapped.game
    game.close()  # to start it again with a seed that we know
    game.set_seed(ENGINE_SEEDS[0])
    game.init()
    for seed in ENGINE_SEEDS:
        game.set_seed(seed)
        note(seed, env.action_space.sample(), env.reset()[0])
        while not steps[-1]["done"]:
            action = env.action_space.sample()
            note(seed, action, *env.step(action))
    env.close()
    np.savez(file, **{key: np.array([step[key] for step in steps]) for key in steps[0]})


if __name__ == "__main__":
    {"outputs": outputs, "score": score, "frames": frames}[sys.argv[1]](*sys.argv[2:])
