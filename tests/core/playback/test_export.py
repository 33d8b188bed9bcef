"""An exported model, run by onnxruntime, against the policy that it came from."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from running import RUN, run_command, train_quickly
from toy_envs import Masked, Strict

import sf_core
from sf_core.envs.spaces import leaves
from sf_examples.custom_encoder import LayerNormEncoder

NESTED_OBSERVATION = spaces.Dict(
    frames=spaces.Box(0, 255, (2, 12, 10, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    table=spaces.Box(-5, 5, (2, 3), np.float64),
)
NESTED_ACTION = spaces.Dict(
    move=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(10, 20, (2,))]),
    count=spaces.Box(-3, 4, (2,), np.int32),
    switches=spaces.MultiBinary(2),
    dials=spaces.MultiDiscrete([2, 4], start=[5, 0]),
)
SCREEN = spaces.Box(0, 255, (3, 40, 44), np.uint8)
CASES = {
    "gru": (lambda: Strict(SCREEN, spaces.Discrete(3, start=-1)), {"use_rnn": True, "obs_scale": 255}),
    "nested": (
        lambda: Strict(NESTED_OBSERVATION, NESTED_ACTION),
        {"use_rnn": True, "rnn_type": "lstm", "rnn_num_layers": 2, "rnn_skip": True}
        | {"encoder_conv_architecture": "resnet_impala", "actor_critic_share_weights": False}
        | {"use_last_action": True, "use_last_reward": True},
    ),
    "attention over a grid": (
        lambda: Strict(spaces.Box(-20, 40, (2, 3), np.int16), spaces.Discrete(3)),
        {"use_rnn": True, "rnn_type": "attention", "attention_window": 4, "rnn_num_layers": 2, "grid_keys": "obs"},
    ),
    "mask in the observation": (Masked, {"use_rnn": True}),
    "mask in the info": (lambda: Masked("info"), {}),
    "own encoder": (lambda: Strict(spaces.Box(-1, 1, (4,)), spaces.Box(-2, 0, (3,))), {"encoder": LayerNormEncoder}),
}


def at(value, path):
    return at(value[path[0]], path[1:]) if path else value


def feed(session, env, obs, info):
    given = {"/".join(map(str, path)) or "obs": at(obs, path) for path, _ in leaves(env.observation_space)} | info
    given |= {"action_mask": given["action_mask"].astype(bool)} if "action_mask" in given else {}
    return {each.name: np.asarray(given[each.name])[None] for each in session.get_inputs() if each.name in given}


@pytest.mark.parametrize(
    ("case", "opset"), [*((case, 18) for case in CASES), ("nested", 15), ("attention over a grid", 15)]
)
def test_onnxruntime_acts_as_the_policy_does_for_100_steps(case, opset):
    make_env, flags = CASES[case]
    code = {name: value for name, value in flags.items() if callable(value)}
    sizes = {"rnn_size": 8} if flags.get("use_rnn") else {}
    sizes |= {"encoder_conv_mlp_layers": 16} if case in ("gru", "nested") else {}
    train_quickly(make_env, 1, policy_head_gain=3, **sizes, **flags)
    assert sf_core.main(["export", "--eval_deterministic", f"--opset={opset}"], **code) == 0
    assert onnx.load(RUN / "policy.onnx").opset_import[0].version == opset
    session, policy, env = (
        onnxruntime.InferenceSession(RUN / "policy.onnx"),
        sf_core.load_policy(RUN, **code),
        make_env(),
    )
    memory = {
        each.name: np.zeros((1, each.shape[1]), "f") for each in session.get_inputs() if each.name == "rnn_states"
    }
    env.observation_space.seed(0)
    (obs, info), state, seen = env.reset(seed=0), None, set()
    for reward in np.random.default_rng(0).normal(size=100).astype("f"):
        action, state = policy.act(obs, state, deterministic=True, reward=reward, **info)
        outputs = session.run(None, feed(session, env, obs, info | {"last_reward": reward}) | memory)
        for (path, space), output in zip(leaves(env.action_space), outputs, strict=False):
            assert output[0] in space and output.dtype == space.dtype
            np.testing.assert_allclose(output[0], at(action, path), atol=1e-4)
        if memory:
            memory["rnn_states"] = outputs[-1]
            np.testing.assert_allclose(outputs[-1], state, atol=1e-4)
        seen.add(str(action))
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            obs, info = env.reset()
    assert len(seen) > 1


def test_a_sampling_export_takes_a_batch_and_draws_evenly_from_what_is_allowed():
    train_quickly(Masked, 1, learning_rate=0)
    assert run_command("export", output="a b/agent.onnx") == 0
    inputs = {"time": np.zeros((3000, 1), "f"), "action_mask": np.tile(np.array([1, 0, 0, 1, 0, 1], bool), (3000, 1))}
    (actions,) = onnxruntime.InferenceSession("a b/agent.onnx").run(None, inputs)
    counts = np.bincount(actions)
    assert counts[[0, 3, 5]] == pytest.approx([1000] * 3, abs=150) and not counts[[1, 2, 4]].any()


def test_what_cannot_be_exported_is_refused(capsys):
    train_quickly(lambda: Strict(spaces.Text(2, min_length=2), spaces.Discrete(2)), 1)
    assert run_command("export") == run_command("export", output=RUN / "config.json") == 2
    errors = capsys.readouterr().err
    assert "no form as a tensor" in errors and "must end in .onnx" in errors and not list(Path().rglob("*.onnx"))
