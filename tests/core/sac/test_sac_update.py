"""SAC's arithmetic and its replay buffer, against plain references."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from running import config_with
from torch import distributions

from sf_core.compiling.compiler import EAGER
from sf_core.compiling.xla import Xla
from sf_core.config.sections import ModelConfig
from sf_core.envs.actions import ActionPart
from sf_core.envs.demonstrations import Demonstration
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError
from sf_core.learning.algorithm import AlgorithmContext
from sf_core.learning.replay_buffer import FILE_NAME, ReplayBuffer, transition_dtype, transitions_of_demonstration
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.distributions import ActionDistribution
from sf_core.models.normalizers import Normalizer
from sf_core.sac.sac import SAC, Minibatches

PLAIN = EnvSpec(spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2, 3)))
NESTED = EnvSpec(
    spaces.Dict(place=spaces.Box(-9, 9, (19,)), kind=spaces.Discrete(3)),
    spaces.Dict(arm=spaces.Box(10, 20, (2,)), grip=spaces.Box(0, 1, (1,))),
)


def episode(spec, steps, seed=0, terminated=True, final=True):
    random = np.random.default_rng(seed)
    obs = {
        key: (3 * random.random(array.shape)).astype(array.dtype) for key, array in spec.allocate(steps + final).items()
    }
    actions = random.standard_normal((steps, spec.actions.columns), np.float32)
    return Demonstration(obs, actions, random.standard_normal(steps, np.float32), terminated)


def make_sac(compiler=EAGER, spec=PLAIN, device="cpu", batch_size=16, critics=(20, 33), max_grad_norm=0.0, **model):
    torch.manual_seed(1)
    optimizer = {"learning_rate": 0.01, "adam_eps": 1e-3, "max_grad_norm": max_grad_norm}
    config = config_with(critic_mlp_layers=critics, gamma=0.9, batch_size=batch_size, **optimizer)
    actor = ActorCritic(spec, ModelConfig(**{"encoder_mlp_layers": (9, 17), "adaptive_stddev": True} | model))
    demonstrations = [episode(spec, 10, seed) for seed in range(4)]
    return SAC(actor, config, AlgorithmContext(torch.device(device), demonstrations=demonstrations, compiler=compiler))


def weights_of(sac):
    modules = sac.model, sac.critics, sac.target_critics
    return [each.detach().cpu() for module in modules for each in module.parameters()] + [
        sac.log_temperature.detach().cpu()
    ]


def fit_value_head(sac):
    sample = sac._sample(1)
    return sac._compiled_fit(sample.obs[0], sample.noise[0], sac._tensor(2.0))


def test_the_squashed_density_is_pytorchs():
    parameters, noise = torch.randn(50, 6) / 2, torch.randn(50, 3)
    actions, log_probs = ActionDistribution(parameters, [ActionPart(2, True), ActionPart(1, True)]).squashed_sample(
        noise
    )
    gaussian = distributions.Normal(parameters[:, [0, 1, 4]].double(), parameters[:, [2, 3, 5]].double().exp())
    squashed = distributions.TransformedDistribution(gaussian, distributions.TanhTransform())
    expected = (gaussian.mean + gaussian.stddev * noise).tanh()
    torch.testing.assert_close((actions, log_probs), (expected.float(), squashed.log_prob(expected).sum(1).float()))


def test_the_density_and_its_gradient_are_finite_at_a_mean_of_20():
    parameters = torch.tensor([[20.0, 0.0], [-20.0, 0.0]], requires_grad=True)
    _, log_probs = ActionDistribution(parameters, [ActionPart(1, True)]).squashed_sample(torch.zeros(2, 1))
    log_probs.sum().backward()
    assert log_probs.tolist() == pytest.approx([40 - np.log(4) - 0.9189385] * 2)
    assert parameters.grad.tolist() == [[2, -1], [-2, -1]]


def test_the_losses_are_those_of_the_paper():
    sac = make_sac(normalize_input=False)
    sac.log_temperature.data.fill_(np.log(0.3))
    sac.set_lr(0.0)
    sac.critics.normalize_weights()
    minibatch = Minibatches(*(each[0] for each in sac._sample(1)))
    obs, actions, rewards, discounts, next_obs, noise, next_noise = minibatch

    def soft_value(critics, obs, noise):
        means, log_stddevs = sac.model.step({"obs": obs}, obs[:, :0], obs[:, 0] > 99).actions.parameters[0].chunk(2, 1)
        drawn = means + log_stddevs.exp() * noise
        density = distributions.Normal(means, log_stddevs.exp()).log_prob(drawn) - (1 - drawn.tanh() ** 2).log()
        return torch.minimum(*critics(obs, drawn.tanh())) - 0.3 * density.sum(1)

    targets = rewards + discounts * soft_value(sac.target_critics, next_obs, next_noise)
    expected = ((sac.critics(obs, actions) - targets) ** 2).mean(), -soft_value(sac.critics, obs, noise).mean()
    found = sac._update_actor(minibatch, torch.tensor(True))[0], sac._update_critics(minibatch)[0]
    torch.testing.assert_close(found[::-1], expected, rtol=1e-3, atol=0)
    assert sac._target_entropy == -3


@pytest.mark.parametrize(
    "case",
    [
        {"nonlinearity": "relu", "actor_critic_share_weights": True, "batch_size": 128},
        {
            "spec": NESTED,
            "adaptive_stddev": False,
            "critic_obs_keys": ("kind",),
            "batch_size": 3,
            "critics": (16,),
            "max_grad_norm": 0.1,
        },
    ],
)
def test_compiled_updates_are_the_eager_ones(case):
    eager, compiled = make_sac(**case), make_sac(Xla(), **case)
    before = [each.clone() for each in weights_of(compiled)]
    for holds_actor in (True, False):
        expected, found = (
            (each.update(each._sample(6), holds_actor), fit_value_head(each)) for each in (eager, compiled)
        )
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-4)
        assert torch.equal(before[0], weights_of(compiled)[0]) == holds_actor
    torch.testing.assert_close(weights_of(compiled), weights_of(eager), rtol=1e-3, atol=2e-4)


def test_a_gpu_updates_as_the_cpu_does(gpu):
    reference, on_gpu = make_sac(spec=NESTED), make_sac(spec=NESTED, device=gpu)
    for each in (reference, on_gpu):
        each.update(each._sample(2), False)
        fit_value_head(each)
    torch.testing.assert_close(weights_of(on_gpu), weights_of(reference), rtol=1e-3, atol=2e-4)


def test_the_stored_state_continues_the_same_updates():
    first, second = make_sac(), make_sac()
    first.update(first._sample(4), False)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_moments(first.optimizer.state_dict()["state"])
    second.load_state_dict(first.state_dict())
    minibatches = first._sample(4)
    for each in (first, second):
        each.update(minibatches, False)
    torch.testing.assert_close(weights_of(second), weights_of(first), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_the_buffer_and_its_file_hold_the_latest_steps_in_order(seed, tmp_path):
    random, dtype = np.random.default_rng(seed), transition_dtype(PLAIN)
    capacity, later_capacity = random.integers(1, 30, 2)
    buffer, added = ReplayBuffer(dtype, capacity), 0
    for count in random.integers(1, 20, random.integers(1, 5)):
        steps = transitions_of_demonstration(episode(PLAIN, count), PLAIN)
        buffer.add(steps._replace(reward=torch.arange(float(added), added := added + count)))
    buffer.save(tmp_path)
    kept = list(range(added))[-capacity:]
    assert np.load(tmp_path / FILE_NAME, allow_pickle=False)["reward"].tolist() == kept
    later = ReplayBuffer(dtype, later_capacity)
    assert later.load(tmp_path) and len(later) == len(kept[-later_capacity:])
    for each, held in ((buffer, kept), (later, kept[-later_capacity:])):
        for recency in (0, 2):
            drawn = each.stretches(each.draw(random, (20_000,), recency), 1).first.reward.numpy()
            shares = np.diff(np.linspace(0, 1, len(held) + 1) ** (1 + recency))
            assert [np.mean(drawn == reward) for reward in held] == pytest.approx(shares, abs=0.012)


def test_a_target_adds_up_three_rewards_or_those_until_the_episodes_end():
    sac = make_sac(batch_size=500)
    sac.buffer = ReplayBuffer(transition_dtype(PLAIN), 7)  # so it wraps around
    for first, steps, terminated in ((90, 3, True), (0, 4, True), (10, 3, False)):
        obs = np.arange(first, first + steps + 1, dtype=np.float32)[:, None].repeat(3, 1)
        recorded = Demonstration({"obs": obs}, np.zeros((steps, 6)), obs[1:, 0], terminated)
        sac.buffer.add(transitions_of_demonstration(recorded, PLAIN))
    drawn = sac._sample(1)
    columns = drawn.obs[0, :, 0], drawn.rewards[0] * sac._reward_unit, drawn.discounts[0], drawn.next_obs[0, :, 0]
    expected = [
        *[(0, 1 + 1.8 + 2.43, 0.729, 3), (1, 2 + 2.7 + 3.24, 0, 4), (2, 3 + 3.6, 0, 4), (3, 4, 0, 4)],
        *[(10, 11 + 10.8 + 10.53, 0.729, 13), (11, 12 + 11.7, 0.81, 13), (12, 13, 0.9, 13)],
    ]
    assert np.unique(np.stack(columns, 1).round(3), axis=0) == pytest.approx(np.array(expected), abs=2e-3)


@pytest.mark.parametrize("damage", ["cut", "pickle", "other env", "NaN"])
def test_a_bad_file_is_set_aside_and_never_unpickled(damage, tmp_path):
    steps, path = np.zeros(5, transition_dtype(NESTED if damage == "other env" else PLAIN)), tmp_path / FILE_NAME
    steps["reward"][2] = np.nan if damage == "NaN" else 0
    np.save(path, np.array([print], object) if damage == "pickle" else steps)
    path.write_bytes(contents := path.read_bytes()[: -9 if damage == "cut" else None])
    buffer = ReplayBuffer(transition_dtype(PLAIN), 10)
    assert not buffer.load(tmp_path) and not len(buffer) and path.with_suffix(".damaged").read_bytes() == contents


@pytest.mark.parametrize(("terminated", "final", "kept"), [(False, True, 4), (False, False, 3), (True, False, 4)])
def test_a_demonstration_gives_only_steps_whose_outcome_is_known(terminated, final, kept):
    recorded = episode(PLAIN, 4, terminated=terminated, final=final)
    steps = transitions_of_demonstration(recorded, PLAIN)
    assert steps.terminated.tolist() == [0] * (kept - 1) + [terminated]
    assert np.array_equal(steps.next_obs[: 3 + final], recorded.obs["obs"][1:])
    (sac := make_sac()).buffer = ReplayBuffer(transition_dtype(PLAIN), kept)
    sac._remember(steps)
    stored = sac.buffer.stretches(torch.arange(kept), 1).first.action
    np.testing.assert_allclose(stored, np.tanh(recorded.actions[:kept]), rtol=1e-6)


def test_steps_that_come_one_at_a_time_are_standardised():
    sac = make_sac()
    seen = [episode(PLAIN, 10, seed).obs["obs"][:-1] for seed in range(4)]
    for seed in range(500):
        step = episode(PLAIN, 1, seed)
        step.obs["obs"] += np.float32([5, -3, 0])
        sac._remember(transitions_of_demonstration(step, PLAIN))
        seen.append(step.obs["obs"][:1])
    normalizer, seen = sac.model.normalizers["obs"], np.concatenate(seen)
    np.testing.assert_allclose(normalizer.running_mean, seen.mean(0), rtol=0.01)
    np.testing.assert_allclose(normalizer.running_var, seen.var(0), rtol=0.05)


def test_a_batch_with_one_valid_sample_counts_it():
    normalizer = Normalizer((1,), running=True, relative=True)
    normalizer.update(torch.tensor([[50.0], [8.0]]), torch.tensor([[False], [True]]))
    assert (normalizer.count.item(), normalizer.running_mean.item()) == (1, 8)


def test_a_buffer_that_may_not_be_read_is_not_taken_for_damaged(tmp_path, monkeypatch):
    def deny(*_, **__):
        raise PermissionError(13, "Permission denied")

    (buffer := make_sac().buffer).save(tmp_path)
    monkeypatch.setattr(np.lib.format, "open_memmap", deny)
    with pytest.raises(RunError, match="Permission denied"):
        buffer.load(tmp_path)
    assert (tmp_path / FILE_NAME).is_file()
