"""Train rejax on a workload, given as JSON. `against_peers.py` runs this in that library's virtual environment.

It compiles gymnax's version of the env into the training loop. It is spared the running statistics of returns.
"""

import json
import math
import sys

import jax
from rejax import PPO
from tensorboardX import SummaryWriter

REPORTS = 20  # between two of them, the compiled loop never returns to Python


def main(flags: dict) -> None:
    agent = PPO.create(
        env=flags["env"],
        num_envs=flags["envs"],
        num_steps=flags["rollout"],
        num_minibatches=flags["num_batches_per_epoch"],
        num_epochs=flags["num_epochs"],
        learning_rate=flags["learning_rate"],
        normalize_observations=True,
        agent_kwargs={"hidden_layer_sizes": flags["encoder_mlp_layers"], "activation": flags["nonlinearity"]},
    )
    batch = flags["envs"] * flags["rollout"]
    updates = math.ceil(flags["train_for_env_steps"] / batch)
    train = jax.jit(lambda state, count: jax.lax.fori_loop(0, count, lambda _, old: agent.train_iteration(old), state))
    state, each = jax.jit(agent.init_state)(jax.random.PRNGKey(0)), math.ceil(updates / REPORTS)
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)  # weak types would make it compile twice
    with SummaryWriter("train_dir/default_experiment/.summary/0") as writer:
        for done in range(0, updates, each):
            state = jax.block_until_ready(train(state, count := min(each, updates - done)))
            for tag in ("perf/_fps", "train/loss"):  # only their times and steps are read
                writer.add_scalar(tag, 0, (done + count) * batch)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
