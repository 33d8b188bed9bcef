"""Population-based training and ratings."""

import os
import random
import re
import signal

import pytest
import torch
from running import ENDLESS, PROMISED_SECONDS, RUN, Program, checkpoints, curve, pid_of, train_quickly, wait_until
from toy_games import Listed, Unlike

import sf_core
from sf_core.population.rules import Rule, hyperparameters_at_start, mutate, rating_change, review, thinned
from sf_core.settings.loading import load_settings

STILL, RESTLESS = Rule(0.25, 0.1, 1e-6, 0.0, (2, 2)), Rule(0.25, 0.1, 1e-6, 1.0, (2, 2))
TUNINGS = {policy: {"rate": 10.0**policy} for policy in range(4)}


def test_the_rule_by_hand():
    def verdict(policy, scores, rule):
        hyperparameters, donor = review(policy, dict(enumerate(scores)), TUNINGS, TUNINGS[0], rule, seed=1)
        return hyperparameters["rate"], donor

    assert [verdict(each, (3, 1, 9, 5), STILL) for each in range(4)] == [(1, None), (100, 2), (100, None), (1000, None)]
    assert verdict(1, (9.5, 9.1, 10, 9.7), STILL) == (10, None)  # within a tenth of the best
    assert verdict(1, (-10.5, -12, -10, -11), STILL) == (100, 2)
    assert verdict(2, (3, 1, 9, 5), RESTLESS) == (100, None) and verdict(0, (3, 1, 9, 5), RESTLESS) == (1, None)
    assert verdict(1, (3, 1, 9, 5), RESTLESS) in ((50, 2), (200, 2))
    assert verdict(3, (3, 1, 9, 5), RESTLESS) in ((500, None), (2000, None))
    assert verdict(0, (0, 1, 9, 5), RESTLESS) == (100, 2)


def test_mutations_follow_their_seed_rate_and_limits():
    rule = Rule(0.3, 0, 0, 0.25, (1.1, 1.5))
    value, first = {"gamma": 0.9, "deep": {"pair": [-2.0, True]}}, {"gamma": 0.5, "deep": {"pair": [7.0, False]}}
    results = [mutate(value, first, rule, random.Random(seed)) for seed in range(4000)]
    assert results[:50] == [mutate(value, first, rule, random.Random(seed)) for seed in range(50)]
    moved = [each["deep"]["pair"][0] for each in results if each["deep"]["pair"] != [-2, True]]
    assert len(moved) == pytest.approx(1000, rel=0.1) and 2 <= moved.count(7) <= 25
    assert all(each == 7 or -3 <= each <= -2.2 or -2 / 1.1 <= each <= -2 / 1.5 for each in moved)
    assert sum(each < -2 for each in moved) == pytest.approx(500, rel=0.15)
    assert all(each["gamma"] == 0.5 or 0.88 <= each["gamma"] <= 1 - 0.1 / 1.2 for each in results)


def test_a_pool_keeps_its_ends_and_spreads_the_rest():
    assert [thinned([0, 10, 11, 13, 30], keep) for keep in (1, 2, 4, 9)] == [
        [30],
        [0, 30],
        [0, 10, 13, 30],
        [0, 10, 11, 13, 30],
    ]
    pool = []
    for version in range(100):
        pool = thinned([*pool, version], 8)
    assert (len(pool), pool[0], pool[-1]) == (8, 0, 99) and max(map(int.__sub__, pool[1:], pool)) <= 2 * 99 / 7


def test_elo_by_hand():
    assert [rating_change(1000, 1000, lead) for lead in (3, 0, -1)] == [2, 0, -2]
    assert rating_change(1400, 1000, 1) == pytest.approx(4 / 11)


def test_mutated_values_are_the_ones_in_use_and_survive_a_resume():
    flags = {"num_policies": 3, "with_pbt": True, "pbt_mutation_rate": 1, "pbt_start_mutation": 10**6, "stats_avg": 5}
    train_quickly(Listed, 512, **flags)
    hyperparameters_of = [checkpoints(policy=policy)[-1]["tuning"] for policy in range(3)]
    assert (
        hyperparameters_of[0]["learning_rate"] == 1e-3
        and len({each["learning_rate"] for each in hyperparameters_of}) == 3
    )

    train_quickly(Listed, 1024, experiment=RUN.name, value_loss_coeff=0)
    for policy, hyperparameters in enumerate(hyperparameters_of):
        assert checkpoints(policy=policy)[-1]["tuning"] == hyperparameters | {"value_loss_coeff": 0}
        pay = hyperparameters["reward_shaping"]["step"]["pay"]
        expected = {"train/lr": hyperparameters["learning_rate"], "train/value_loss": 0, "zz_pbt/rew_step_pay": pay}
        expected |= {"reward/reward_min": 4 * pay, "reward/reward_max": 4 * pay}
        assert {tag: curve(tag, policy=policy)[-1] for tag in expected} == pytest.approx(expected)
        entropy_term = -hyperparameters["exploration_loss_coeff"] * curve("train/entropy", policy=policy)[-1]
        assert curve("train/exploration_loss", policy=policy)[-1] == pytest.approx(entropy_term, rel=1e-4)


def test_a_weak_policy_takes_the_weights_optimiser_and_normalisers_of_a_strong_one(capsys):
    train_quickly(Unlike, 3072, learning_rate=5e-3)
    donor, before = checkpoints(policy=1)[-1], capsys.readouterr()
    flags = {"num_policies": 4, "with_pbt": True, "pbt_period_env_steps": 512, "pbt_mutation_rate": 0}
    train_quickly(Unlike, 4096, learning_rate=0, experiment=RUN.name, **flags)  # only a copy can now make one good
    output = capsys.readouterr().out
    assert "takes the weights" not in before.out
    assert re.search(r"Policy 3 takes the weights of policy 1: its reward is 0\.\d+, against", output)
    assert "Policy 2 takes the weights of policy 0" in output
    recipient = checkpoints(policy=3)[-1]
    assert torch.equal(recipient["model"]["critic_linear.weight"], donor["model"]["critic_linear.weight"])
    assert recipient["optimizer"]["state"][0]["step"] > recipient["train_step"] + 50
    assert recipient["model"]["returns_normalizer.count"] > recipient["env_steps"] + 2000
    assert curve("reward/reward", policy=3)[-1] > 0.8 and not list(RUN.glob("*/*.tmp"))


def test_a_checkpoint_with_a_bad_tuning_is_refused():
    train_quickly(Listed, 1)
    (path,) = RUN.glob("checkpoint_p0/*.pth")
    torch.save(checkpoints()[0] | {"tuning": {"learning_rate": "fast"}}, path)
    with pytest.raises(sf_core.UsageError, match="checkpoint's tuning"):
        train_quickly(Listed, 1000)


def test_a_population_survives_lost_workers_and_saves_every_policy_on_a_signal():
    flags = {"env": "toy_games:Nim", "num_policies": 2, "with_pbt": True, "self_play": True, "inference": "worker"}
    flags |= {"pbt_period_env_steps": 1000, "self_play_period_env_steps": 256, "num_workers": 2}

    def frozen():
        return [max(RUN.glob(f"checkpoint_p{policy}/pool/*.pth"), default=RUN).name for policy in (0, 1)]

    with Program("sf_core", "train", **ENDLESS | flags) as program:
        wait_until(lambda: "Policy 1 now has" in program.output and RUN.name not in frozen())
        for number, victim in enumerate(("rollout worker 1", "inference worker 0"), 1):
            os.kill(pid_of(victim), signal.SIGKILL)
            wait_until(lambda number=number: f"Restart {number} of" in program.output)
            for _ in range(6):
                wait_until(lambda before=frozen(): all(map(str.__gt__, frozen(), before)))  # noqa: B008
        program.process.terminate()
        assert program.process.wait(PROMISED_SECONDS) == 128 + signal.SIGTERM, program.output
        assert checkpoints(policy=0) and checkpoints(policy=1)
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)


def test_a_resume_keeps_the_stored_shaping_of_the_amounts_that_the_env_still_has():
    config = load_settings({"env": "CartPole-v1", "with_pbt": True, "num_policies": 2}).config
    own = {"delta": {"HEALTH": [0.5, -0.3], "ARMOR": [1.0, 0.0]}}
    stored = {"reward_shaping": {"delta": {"HEALTH": [0.7, -0.1], "FRAGCOUNT": [2.0, 0.0]}}}
    kept = hyperparameters_at_start(config, own, stored, changed=(), seed=None)["reward_shaping"]
    assert kept == {"delta": {"HEALTH": [0.7, -0.1], "ARMOR": [1.0, 0.0]}}
    assert hyperparameters_at_start(config, own, stored, ["reward_shaping"], None)["reward_shaping"] == own
