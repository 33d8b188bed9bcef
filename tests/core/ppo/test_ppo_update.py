import copy
import dataclasses

import numpy as np
import pytest
import torch
from gymnasium import spaces
from plain_reference import plain_advantages, plain_model
from small_learner import FORMAT, MODEL, OPTIMIZER, SPEC, STEPS, WIDTH, make_learner, packed, random_batch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from sf_core.config.sections import ModelConfig, OptimizerConfig, RewardConfig
from sf_core.envs.spec import EnvSpec
from sf_core.learning.optimizers import Adam, Lamb
from sf_core.models.actor_critic import ActorCritic
from sf_core.ppo.flags import LossConfig
from sf_core.ppo.minibatch import RewardSizes, compute_targets


def merged_into_fresh_statistics(samples):
    """Mean and variance, starting from one imagined sample of mean 0 and variance 1."""
    n, mean = len(samples), samples.mean(0)
    return mean * n / (n + 1), (1 + samples.var(0) * n + mean**2 * n / (n + 1)) / (n + 1)


@pytest.mark.parametrize(("recompute", "normalization"), [(False, "clipped"), (True, "clipped"), (True, "relative")])
def test_an_update_matches_plain_ppo(device, recompute, normalization):
    learner = make_learner(device, recompute_values=recompute, normalization=normalization)
    config, is_clipped = learner.model.config, normalization == "clipped"
    statistics_of = merged_into_fresh_statistics if is_clipped else lambda samples: (samples.mean(0), samples.var(0))
    batch = random_batch()
    rows, weights = batch.trajectories, packed(learner)["model"]
    images = rows.obs["obs"]
    statistics = statistics_of(images[:-1].flatten(0, 1).permute(0, 3, 1, 2).double() / 255)
    for name, value in zip(("running_mean", "running_var"), statistics, strict=True):
        weights[f"obs_normalizer.running_mean_std.running_mean_std.obs.{name}"] = value

    last = plain_model(weights, config, images[-1:], rows.states[-1], rows.episode_starts[-1:])[1]
    if recompute:
        sampled, last = plain_model(weights, config, images, rows.states[0], rows.episode_starts)[1].split(STEPS)
        rows = dataclasses.replace(rows, values=sampled)
    final = plain_model(weights, config, batch.final_obs["obs"][None], rows.states[2, 2:3], torch.tensor([[False]]))[1]
    next_values = torch.cat([rows.values[1:], last]) * ~rows.terminated
    next_values[1, 2] = final.item()
    rewards = (2 * rows.rewards).clamp(-2.5, 2.5)
    # Relative statistics that have seen no return yet make every value zero.
    old_values, next_values = rows.values * is_clipped, next_values * is_clipped
    advantages = plain_advantages(rewards, old_values, next_values, ~rows.episode_starts[1:], 0.9, 0.8)
    returns = advantages + old_values
    explained = (1 - advantages.var() / returns.var()).clamp(min=-1).item()
    mean, variance = statistics_of(returns.flatten())
    returns = (returns - mean) / variance.sqrt()
    advantages = (advantages - advantages.mean()) / advantages.std()

    parameters = {name: tensor.requires_grad_() for name, tensor in weights.items() if "normalizer" not in name}
    optimizer = torch.optim.Adam(parameters.values(), lr=0.01, eps=1e-3)
    logits, values = plain_model(weights, config, images[:-1], rows.states[0], rows.episode_starts[:-1])
    policy = Categorical(logits=logits)
    acted = Categorical(logits=rows.action_parameters)
    ratio = (policy.log_prob(rows.actions[..., 0]) - acted.log_prob(rows.actions[..., 0])).exp()
    clipped_values = values.clamp(rows.values - 0.3, rows.values + 0.3)
    loss = (
        -torch.min(ratio * advantages, ratio.clamp(1 / 1.1, 1.1) * advantages).mean()
        + 0.5 * torch.max((values - returns) ** 2, (clipped_values - returns) ** 2).mean()
        - 0.1 * policy.entropy().mean()
        + 0.3 * kl_divergence(policy, acted).mean()
    )
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 0.5)
    optimizer.step()

    stats = learner.learn(batch).scalars()
    assert (stats["loss"], stats["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    assert stats["explained_variance"] == pytest.approx(explained, abs=1e-3)
    assert_close({name: packed(learner)["model"][name] for name in parameters}, parameters, atol=2e-5, rtol=0)
    assert (learner.train_step, learner.env_steps) == (1, 4 * STEPS * WIDTH)


@pytest.mark.parametrize("reason", ["invalid", "stale", "another policy's"])
def test_unusable_samples_teach_nothing_and_are_not_counted(reason):
    results = []
    for junk in (0.0, 50.0):
        learner, batch = make_learner(max_policy_lag=3), random_batch()
        rows = batch.trajectories
        column, value = {"invalid": (rows.valid, False), "stale": (rows.policy_versions, -4)}.get(
            reason, (rows.policy_ids, 1)
        )
        column[:, 0] = value
        rows.rewards[:, 0], rows.action_parameters[:, 0, 0], rows.actions[:, 0] = junk, -junk, junk % 3
        assert learner.learn(batch).scalars()["valids_fraction"] == pytest.approx(5 / 6)
        assert learner.env_steps == 4 * STEPS * (WIDTH - 1)
        results.append(packed(learner)["model"])
    assert_close(*results, atol=0, rtol=0)


def test_a_batch_with_nothing_usable_is_skipped():
    learner, batch = make_learner(), random_batch()
    batch.trajectories.valid[:] = False
    before = packed(learner)["model"]
    assert learner.learn(batch) is None
    assert_close(packed(learner)["model"], before)


def test_policy_lag_is_reported():
    learner, batch = make_learner(), random_batch()
    learner.train_step = 10
    batch.trajectories.policy_versions[:] = torch.tensor([4, 8, 8, 8, 10, 10])
    stats = learner.learn(batch).scalars()
    assert [stats[f"version_diff_{kind}"] for kind in ("min", "avg", "max")] == [0, 2, 6]


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_epoch_sees_every_sample_once_in_runs_of_consecutive_steps(shuffle):
    learner = make_learner(
        recurrence=2, batch_size=8, num_batches_per_epoch=3, num_epochs=2, shuffle_minibatches=shuffle
    )
    batch = random_batch()
    rows, seen = batch.trajectories, []
    names = 10 * torch.arange(WIDTH) + torch.arange(STEPS + 1)[:, None]
    rows.obs["obs"][:, :, 0, 0, 0], rows.states[:, :, 0] = names, names

    def record(module, arguments):
        if torch.is_grad_enabled():
            obs, state, _ = arguments
            assert state[:, 0].tolist() == obs["obs"][0, :, 0, 0, 0].tolist()  # each run starts from its own state
            seen.extend(obs["obs"][:, :, 0, 0, 0].T.tolist())

    learner.model.register_forward_pre_hook(record)
    learner.learn(batch)
    expected = [[10 * column + step, 10 * column + step + 1] for column in range(WIDTH) for step in (0, 2)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == expected
    assert (seen[:12] != seen[12:]) == shuffle
    assert learner.train_step == 6


@pytest.mark.parametrize("rnn_type", ["gru", "lstm", "attention"])
@pytest.mark.parametrize("exploration", ["entropy", "symmetric_kl"])
def test_an_update_stays_on_its_device_and_never_reads_from_it(rnn_type, exploration):
    """Meta tensors hold no data, so reading a value, or mixing in a CPU tensor, raises."""
    sizes = {"batch_size": 12, "num_batches_per_epoch": 2, "num_epochs": 2}
    model = {"rnn_type": rnn_type, "rnn_num_layers": 2, "actor_critic_share_weights": False}
    learner = make_learner("meta", exploration_loss=exploration, **sizes, **model)
    stats = learner.update(random_batch(state_size=learner.model.state_size).to(torch.device("meta")))
    assert {tensor.device.type for tensor in (*stats.values(), *learner.model.buffers())} == {"meta"}
    assert learner.train_step == 4


def test_acting_stays_on_its_device_and_never_reads_from_it():
    model, rows = ActorCritic(SPEC, MODEL).to("meta").for_acting(), random_batch().to(torch.device("meta")).trajectories
    output = model.step({"obs": rows.obs["obs"][0]}, rows.states[0], rows.episode_starts[0])
    results = (output.actions.log_prob(output.actions.sample(model.draw_noise(WIDTH))), output.values, output.state)
    assert {tensor.device.type for tensor in results} == {"meta"}


@pytest.mark.cuda
@pytest.mark.parametrize("schedule", ["constant", "kl_adaptive_minibatch"])
def test_an_update_never_waits_for_the_gpu(schedule):
    learner = make_learner("cuda", batch_size=12, num_batches_per_epoch=2, lr_schedule=schedule)
    batch = random_batch().to(torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.train_step == 2


@pytest.mark.parametrize(("schedule", "changes"), [("kl_adaptive_minibatch", 6), ("kl_adaptive_epoch", 2)])
@pytest.mark.parametrize(("threshold", "factor"), [(1e-9, 1 / 1.5), (1e9, 1.5)])
def test_an_adaptive_rate_changes_as_often_as_it_says(device, schedule, changes, threshold, factor):
    sizes = {"batch_size": 8, "num_batches_per_epoch": 3, "num_epochs": 2}
    learner = make_learner(
        device, learning_rate=1e-4, lr_schedule=schedule, lr_schedule_kl_threshold=threshold, **sizes
    )
    assert learner.learn(random_batch()).scalars()["lr"] == pytest.approx(1e-4 * factor**changes)


def test_the_optimiser_steps_by_the_adapted_rate(device):
    learner = make_learner(device, lr_schedule="kl_adaptive_epoch", adam_eps=1e-12)
    learner.set_lr(0.004)
    before = packed(learner)["model"]["critic_linear.bias"]
    learner.learn(random_batch())
    # Adam's first step is the rate itself.
    assert (packed(learner)["model"]["critic_linear.bias"] - before).abs().item() == pytest.approx(0.004, rel=1e-3)


def test_advantages_below_the_floor_teach_in_proportion_to_their_size():
    def policy_loss(floor):
        learner = make_learner(advantage_floor=floor)
        return learner.learn(random_batch()).scalars()["policy_loss"]

    assert policy_loss(0.03) == policy_loss(1e-7) != 0
    assert policy_loss(100.0) == pytest.approx(10 * policy_loss(1000.0), rel=1e-4)


def test_scheduled_losses_follow_the_frames_learned_from():
    def stats_halfway(**changes):
        learner = make_learner(**changes)
        learner.env_steps = 500_000
        learner.model.initialize()  # to a policy that is close to uniform
        return learner.learn(random_batch()).scalars()

    assert stats_halfway(gamma=0.5, final_gamma=1 - 1 / 18) == pytest.approx(stats_halfway(gamma=0.9))
    assert stats_halfway(balance_loss_coeff=1.0, balance_env_steps=500_000)["balance_loss"] == 0
    fading = stats_halfway(balance_loss_coeff=1.0, balance_env_steps=2_000_000)
    assert fading["balance_loss"] == pytest.approx(-0.75 * np.log(3), rel=0.002)


def test_the_balance_loss_brings_back_a_policy_that_has_collapsed():
    def share_after_learning(**changes):
        # The floor mutes the random rewards, which may punish a rare action the one time that it is drawn.
        learner = make_learner(exploration_loss_coeff=0, kl_loss_coeff=0, adam_eps=1e-6, advantage_floor=100, **changes)
        learner.env_steps = 900_000
        learner.model.initialize()
        with torch.no_grad():
            learner.model.network.policy_head.linear.bias[0] = 7  # a probability of 99.8%
        shares = []
        for seed in range(100):
            rows = (batch := random_batch(seed)).trajectories
            with torch.no_grad():
                policy, values, *_ = learner.model(rows.obs, rows.states[0], rows.episode_starts)
            rows.actions.copy_(policy.sample(learner.model.draw_noise(WIDTH))[:-1])
            rows.action_parameters.copy_(policy.parameters[:-1])
            rows.values.copy_(values[:-1])
            shares.append(policy.parameters.softmax(-1)[..., 0].mean().item())
            learner.learn(batch)
        return np.mean(shares[50:])

    assert share_after_learning(balance_loss_coeff=0.3, balance_information=0.5, balance_env_steps=None) < 0.8
    assert share_after_learning(balance_loss_coeff=0.3) > 0.99  # It has faded long ago.


def test_adam_follows_pytorchs_and_hands_its_state_over(device):
    ours, theirs = (torch.linspace(-1, 1, 5, device=device).requires_grad_() for _ in range(2))
    unused = torch.ones(2, device=device, requires_grad=True)
    config = OptimizerConfig(learning_rate=0.1, adam_beta1=0.5, adam_beta2=0.8, adam_eps=0.01, max_grad_norm=3.0)
    adam, plain = Adam([unused, ours], config), torch.optim.Adam([unused, theirs], 0.1, (0.5, 0.8), 0.01)
    for step in range(8):
        if step == 4:
            plain = torch.optim.Adam([unused, theirs])
            plain.load_state_dict(copy.deepcopy(adam.state_dict()))
        plain.zero_grad()
        theirs.pow(4).sum().backward()
        assert_close(adam.step(ours.pow(4).sum()), torch.nn.utils.clip_grad_norm_(theirs, 3.0))
        plain.step()
        assert_close(ours, theirs)


def test_a_restored_learner_continues_exactly(device):
    original, restored = make_learner(device), make_learner(device)
    original.learn(random_batch(0))
    checkpoint = copy.deepcopy(packed(original))
    FORMAT.restore_model(checkpoint, restored.model)
    FORMAT.restore_optimizer(checkpoint, restored.model, restored.optimizer)
    for learner in (original, restored):
        learner.learn(random_batch(1))
    assert_close(packed(restored)["model"], packed(original)["model"], atol=1e-6, rtol=0)


def test_vtrace_weighs_each_error_by_how_much_likelier_its_action_has_become():
    model, batch = ActorCritic(SPEC, dataclasses.replace(MODEL, normalize_returns=False)), random_batch()
    rows = batch.trajectories
    weights = FORMAT.pack(model, Adam([], OPTIMIZER), 0, 0, 0.0)["model"]
    logits, values = plain_model(weights, MODEL, rows.obs["obs"][:-1], rows.states[0], rows.episode_starts[:-1])
    now, then = (Categorical(logits=each).log_prob(rows.actions[..., 0]) for each in (logits, rows.action_parameters))
    errors = (now - then).exp().clamp(max=1.1) * (rows.rewards - values)
    targets = compute_targets(
        model,
        batch,
        LossConfig(with_vtrace=True, vtrace_rho=1.1),
        RewardConfig(gamma=0),
        RewardSizes(1.0, 1e9),
        True,
        None,
    )
    assert_close((targets.advantages, targets.returns), (errors, values + errors))


def test_lamb_by_hand_and_past_a_step_that_is_not_finite(device):
    weights, zeros = (torch.tensor(each, device=device, requires_grad=True) for each in ([3.0, 4.0], [0.0]))
    lamb = Lamb([weights, zeros], OptimizerConfig(learning_rate=0.1, max_grad_norm=0))
    lamb.step(weights.sum() * torch.nan + zeros.sum())
    lamb.step(7 * weights[0] - 0.5 * weights[1] + zeros.sum())
    # Adam's first direction is each gradient's sign. The step is a tenth as long as the weights, or Adam's own from 0.
    direction = np.array([1 + 3e-4, -1 + 4e-4])
    assert weights.tolist() == pytest.approx([3, 4] - 0.5 * direction / np.linalg.norm(direction), abs=1e-5)
    assert zeros.item() == pytest.approx(-0.1, abs=1e-5)
    large = torch.tensor([500.0], device=device, requires_grad=True)
    Lamb([large], OptimizerConfig(learning_rate=0.1)).step(large.sum())
    assert large.item() == pytest.approx(499)


@pytest.mark.parametrize(
    ("kind", "spread"), [("orthogonal", 2 / 200**0.5), ("xavier_uniform", 2 / 150**0.5), ("torch_default", 600**-0.5)]
)
def test_first_weights_have_the_spread_of_their_scheme(kind, spread):
    config = ModelConfig(encoder_mlp_layers=(100,), policy_initialization=kind, policy_init_gain=2)
    model = ActorCritic(EnvSpec(spaces.Box(0, 1, (200,)), spaces.Discrete(2)), config)
    model.initialize()
    weight, bias = model.network.first_trunk.encoder.parameters()
    assert weight.std().item() == pytest.approx(spread, rel=0.02) and not bias.any()
