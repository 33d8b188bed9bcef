import math

import pytest
import torch
from plain_reference import plain_advantages
from torch import tensor
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

from sf_core.envs.actions import ActionPart
from sf_core.learning.optimizers import TensorConfig, kl_adapted_lr, scheduled_discount, scheduled_lr
from sf_core.models.distributions import ActionDistribution, draw_noise
from sf_core.ppo.flags import LossConfig
from sf_core.ppo.loss import (
    ValidSamples,
    balance_loss,
    clipped_policy_loss,
    clipped_value_loss,
    generalized_advantages,
    ppo_loss,
    probability_ratio,
    vtrace,
)


@pytest.mark.parametrize(
    ("policies", "enough", "weight"),
    [
        ([[0.5, 0.5], [0.5, 0.5]], 0.5, 0.3),
        ([[0.99, 0.01], [0.99, 0.01]], 0.5, 0.3),
        ([[0.9, 0.1], [0.1, 0.9]], 0.5, 0.3 * (1 - (0.6931 - 0.3251) / 0.5)),
        ([[0.99, 0.01], [0.01, 0.99]], 0.5, 0),
        ([[0.99, 0.01], [0.01, 0.99]], 0, 0.3),
        ([[0.5, 0.5], [0.5, 0.5]], 0, 0.3),
    ],
)
def test_the_balance_loss_lasts_while_the_policy_ignores_its_state(policies, enough, weight):
    config = LossConfig(balance_loss_coeff=0.3, balance_information=enough)
    of_mean = Categorical(tensor(policies).mean(0)).entropy().requires_grad_()
    own = Categorical(tensor(policies)).entropy().mean()
    loss = balance_loss(of_mean, own, TensorConfig(config, torch.device("cpu")).section)
    assert loss.item() == pytest.approx(-weight * of_mean.item(), abs=1e-4)
    assert torch.autograd.grad(loss, of_mean)[0].item() == pytest.approx(-weight, abs=1e-4)


def test_advantages_by_hand():
    # Errors: 1 + .5 * 2 - 1 = 1, then 0 + 0 - 2 = -2 at an episode's end, then 3 + .5 * 4 - 1 = 4.
    rewards, values, next_values = tensor([1.0, 0, 3]), tensor([1.0, 2, 1]), tensor([2.0, 0, 4])
    advantages = generalized_advantages(rewards, values, next_values, tensor([True, False, True]), 0.5, 0.5)
    assert advantages.tolist() == [1 - 0.25 * 2, -2, 4]


@pytest.mark.parametrize("seed", range(8))
def test_advantages_match_their_definition(seed):
    torch.manual_seed(seed)
    shape = (seed + 1, 3)
    arguments = (*torch.randn(3, *shape), torch.rand(shape) > 0.3, *torch.rand(2).tolist())
    assert_close(generalized_advantages(*arguments), plain_advantages(*arguments))


def test_policy_loss_clips_only_moves_that_look_like_gains():
    ratio = tensor([2.0, 2.0, 0.5, 0.5, 1.1], requires_grad=True)
    loss = clipped_policy_loss(ratio, tensor([1.0, -1, 1, -1, 2]), clip=0.25)
    assert_close(loss, tensor([-1.25, 2, -0.5, 0.8, -2.2]))
    loss.sum().backward()
    assert ratio.grad.tolist() == [0, 1, -1, 0, -2]


def test_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = clipped_value_loss(tensor([3.0, -2, 0.5]), torch.zeros(3), tensor([4.0, 4, 4]), clip=1)
    assert loss.tolist() == [9, 36, 12.25]


def test_the_whole_loss_by_hand():
    """The ratios are 2 and 1/2, clipped to 1.25 and 0.8. The third sample is not valid."""
    loss = ppo_loss(
        log_probs=tensor([[0.5, 0.25, 0.9]]).log(),
        old_log_probs=tensor([[0.25, 0.5, 0.1]]).log(),
        advantages=tensor([[1.0, -2.0, 50.0]]),
        values=tensor([[3.0, 1.0, 50.0]]),
        old_values=tensor([[0.0, 1.0, 0.0]]),
        returns=tensor([[4.0, 0.0, 0.0]]),
        entropies=tensor([[1.0, 3.0, 50.0]]),
        other_terms={"mine": tensor([[7.0, 1.0, 50.0]])},
        valid=ValidSamples(tensor([[True, True, False]]), torch.zeros(1, 3)),
        config=LossConfig(ppo_clip_ratio=0.25, ppo_clip_value=1.0, value_loss_coeff=0.5, exploration_loss_coeff=0.1),
    )
    expected = {"policy_loss": (-1.25 + 1.6) / 2, "value_loss": 0.5 * (9 + 1) / 2, "exploration_loss": -0.2, "mine": 4}
    assert dict(zip(loss.names, loss.terms.tolist(), strict=True)) == pytest.approx(expected)
    assert loss.total.item() == pytest.approx(6.475)


def test_the_horizon_grows_evenly_and_then_stays():
    # Horizons of 10, 55 and 100.
    discounts = [scheduled_discount(0.9, 0.99, progress) for progress in (0, 0.5, 1, 3)]
    assert discounts == pytest.approx([0.9, 54 / 55, 0.99, 0.99])
    assert scheduled_discount(1.0, None, 0.5) == 1


def test_sure_samples_that_disagree_have_a_mean_of_high_entropy():
    logits = 50 * tensor([[[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]])
    policy, allowed = ActionDistribution(logits, [ActionPart(3)]), tensor([True, True, False]).expand(1, 4, 3)
    assert policy.entropy_of_mean(tensor([[0.5, 0.5, 0, 0]])).item() == pytest.approx(math.log(2))
    assert policy.entropy_of_mean(tensor([[0, 0, 0.5, 0.5]])).item() == pytest.approx(0, abs=1e-6)
    masked = ActionDistribution(logits.requires_grad_(), [ActionPart(3)], allowed).entropy_of_mean(torch.ones(1, 4) / 4)
    assert masked.item() == pytest.approx(math.log(2)) and torch.autograd.grad(masked, logits)[0].isfinite().all()


def test_ratio_is_bounded():
    assert_close(
        probability_ratio(tensor([0.0, -500, math.log(0.3)]), tensor([-500, 0, math.log(0.2)])), tensor([20, 0.05, 1.5])
    )


def test_masked_statistics_ignore_invalid_entries():
    values, valid = tensor([1.0, math.nan, 3, 5]), tensor([True, False, True, True])
    assert ValidSamples(valid, values).mean(values) == 3
    assert ValidSamples(valid, values).standardized_advantages(1).tolist() == [-1, 0, 0, 1]
    assert ValidSamples(valid, values).standardized_advantages(8).tolist() == [-0.25, 0, 0, 0.25]
    assert ValidSamples(torch.zeros_like(valid), values).mean(values) == 0


def test_linear_decay_follows_the_budget():
    assert [scheduled_lr("linear_decay", 2.0, progress) for progress in (0, 0.25, 1, 1.5)] == [2, 1.5, 0, 0]
    assert scheduled_lr("constant", 2.0, 0.9) == 2


@pytest.mark.parametrize(
    ("rate", "divergence", "expected"),
    [(3, 0.21, 2), (3, 0.19, 3), (3, 0.06, 3), (3, 0.04, 4.5), (1.2, 9, 1), (4, 0, 5)],
)
def test_an_adaptive_rate_moves_by_half_again_within_its_limits(rate, divergence, expected):
    assert kl_adapted_lr(tensor(float(rate)), tensor(divergence), 0.1, 1, 5).item() == pytest.approx(expected)


def test_mixed_and_masked_parts_match_torch(device):
    parts = (ActionPart(3), ActionPart(3), ActionPart(2, continuous=True), ActionPart(2))
    allowed = tensor([1, 0, 1, 1, 1, 1, 0, 1], device=device).bool()

    def both():
        values = torch.randn(500, 12, device=device)
        plain = [
            Categorical(logits=values[:, [0, 2]]),
            Categorical(logits=values[:, 3:6]),
            *(Normal(values[:, 6 + axis], values[:, 8 + axis].exp()) for axis in range(2)),
        ]
        return ActionDistribution(values, parts, allowed.expand(500, -1)), plain

    (ours, plain), (other, other_plain) = both(), both()
    actions = ours.sample(draw_noise([500], 2, 8, None, device))
    assert set(actions[:, 0].tolist()) == {0, 2} and set(actions[:, 4].tolist()) == {1}
    as_plain = [actions[:, 0] / 2, *actions[:, 1:4].unbind(1)]
    assert_close(ours.log_prob(actions), sum(map(lambda part, own: part.log_prob(own), plain, as_plain)))
    assert_close(ours.entropy(), sum(part.entropy() for part in plain))
    assert_close(ours.kl_from(other), sum(map(kl_divergence, plain, other_plain)), rtol=1e-4, atol=1e-4)
    assert_close(ours.mode()[:, :3], torch.stack([2 * plain[0].mode, plain[1].mode, plain[2].mean], 1))
    scores = (actions[:, 2] - plain[2].mean) / plain[2].stddev
    assert (scores.mean().item(), scores.std().item()) == pytest.approx((0, 1), abs=0.15)


def test_uniform_means_even_over_the_allowed_actions():
    masked = ActionDistribution(tensor([[2.0, 9, 2]]), (ActionPart(3),), tensor([[True, False, True]]))
    assert masked.symmetric_kl_from_uniform() == 0


def test_distribution_matches_torch(device):
    logits = 3 * torch.randn(4, 6, 8, device=device)
    ours = ActionDistribution(logits, (ActionPart(3), ActionPart(5)))
    parts = [Categorical(logits=part) for part in logits.split([3, 5], -1)]
    uniforms = [Categorical(logits=torch.zeros_like(part.logits)) for part in parts]
    actions = ours.sample(draw_noise([4, 6], 0, 8, None, device))

    assert_close(ours.log_prob(actions), sum(part.log_prob(actions[..., i]) for i, part in enumerate(parts)))
    assert_close(ours.entropy(), sum(part.entropy() for part in parts))
    both_ways = sum(kl_divergence(p, u) + kl_divergence(u, p) for p, u in zip(parts, uniforms, strict=True))
    assert_close(ours.symmetric_kl_from_uniform(), both_ways / 2)
    assert_close(ours.mode().long(), torch.stack([part.mode for part in parts], -1))


def test_samples_follow_the_probabilities(device):
    probabilities = tensor([0.05, 0.25, 0.7], device=device)
    actions = ActionDistribution(probabilities.log().expand(50_000, 3), (ActionPart(3),)).sample(
        draw_noise([50_000], 0, 3, None, device)
    )
    assert_close(actions.long().flatten().bincount() / 50_000, probabilities, atol=0.01, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_vtrace_matches_the_papers_sum(seed):
    torch.manual_seed(seed)
    rewards, values, next_values = torch.randn(3, 7, 4)
    continues, (rhos, traces) = torch.rand(7, 4) < 0.8, torch.rand(2, 7, 4)
    next_values[:-1] = torch.where(continues[:-1], values[1:], next_values[:-1])
    targets, expected = values.clone(), torch.zeros(7, 4)
    for column in range(4):
        for start in reversed(range(7)):
            weight = 1.0
            for step in range(start, 7):
                at = step, column
                targets[start, column] += weight * rhos[at] * (rewards[at] + 0.9 * next_values[at] - values[at])
                weight *= 0.9 * traces[at] * continues[at]
            at = start, column
            following = targets[start + 1, column] if start < 6 and continues[at] else next_values[at]
            expected[at] = rhos[at] * (rewards[at] + 0.9 * following - values[at])
    advantages, corrections = vtrace(rewards, values, next_values, continues, 0.9, rhos, traces)
    torch.testing.assert_close((advantages, values + corrections), (expected, targets))
