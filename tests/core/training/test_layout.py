import itertools
import math

import pytest
import torch
from pretend_cuda import pretending
from running import config_with, spec_like

from sf_core.config.sections import LayoutConfig
from sf_core.models.devices import usable_gpus
from sf_core.ppo.ppo import PPO
from sf_core.processes.machine import Cpus, cgroup_quota
from sf_core.settings.loading import load_settings
from sf_core.training.layout import count_buffers, gpus_of_rank, place, plan_layout


def plan(cpus, on_gpu=False, trajectories=32, **flags):
    cpus = Cpus(tuple(range(cpus)), cpus) if isinstance(cpus, int) else cpus
    return plan_layout(LayoutConfig(**flags), trajectories, cpus, on_gpu=on_gpu, has_images=True)


def trajectories_in_flight(layout, trajectories=32, **flags):
    sizes = {"num_agents": layout.num_envs, "agents_per_group": layout.envs_per_group}
    return layout.num_envs * count_buffers(config_with(**flags), trajectories=trajectories, mixed=False, **sizes)


def plan_doom(cpus, gpus, **flags):
    """With no flags but these, on a machine that is described by two numbers."""
    config = load_settings({"env": "doom_health_gathering_supreme", **flags}).for_env(spec_like(True)).config
    with pretending(gpus):
        usable = usable_gpus(config.layout.device)
    layout = plan_layout(
        config.layout,
        PPO.trajectories_per_batch(config, 1),
        Cpus(tuple(range(cpus)), cpus),
        on_gpu=bool(usable),
        has_images=True,
        deterministic=bool(config.layout.deterministic),
    )
    return layout, *([device.index for device in role] for role in place(usable, 1, layout.inference_workers))


@pytest.mark.parametrize(
    ("cpus", "gpus", "workers", "envs", "acting_on"),
    [(2, 1, 2, 16, [0]), (4, 1, 3, 12, [0]), (16, 1, 14, 8, [0]), (16, 4, 14, 8, [0]), (64, 4, 61, 4, [1, 2])],
)
def test_dooms_defaults_on_a_machine_with_gpus(cpus, gpus, workers, envs, acting_on):
    layout, learners, actors = plan_doom(cpus, gpus)
    assert (layout.num_workers, layout.num_envs_per_worker, layout.worker_num_splits) == (workers, envs, 2)
    assert layout.worker_cpus == [(cpu,) for cpu in range(cpus - workers, cpus)]
    assert (learners, actors, layout.inference_workers) == ([0], acting_on, len(acting_on))


@pytest.mark.parametrize("cpus", [1, 3, 8, 24, 48, 96, 256])
def test_more_cpus_add_only_so_much_policy_lag(cpus):
    layout, *_ = plan_doom(cpus, 1)
    assert 32 <= layout.num_workers * layout.num_envs_per_worker <= 8 * 32


def test_a_named_gpu_is_the_only_one_used():
    assert plan_doom(64, 4, device="cuda:2")[1:] == ([2], [2])


def test_a_deterministic_run_learns_on_the_gpu_and_acts_in_every_worker():
    layout, learners, actors = plan_doom(16, 1, deterministic=True)
    assert (layout.inference, layout.num_workers, learners, actors) == ("inline", 15, [0], [None])


def test_policies_and_ranks_take_the_gpus_in_turn():
    gpus = [torch.device("cuda", index) for index in range(2)]
    assert place(gpus, 3, 3) == ([*gpus, gpus[0]], gpus)
    assert [gpus_of_rank(gpus, index, 8) for index in (0, 1)] == [gpus[:1], gpus[1:]]
    assert gpus_of_rank(gpus[:1], 5, 8) == gpus[:1]  # the launcher shows each rank only its own


def test_without_a_gpu_every_cpu_samples_or_learns_and_one_does_both():
    layout = plan(2)
    assert (layout.worker_cpus, layout.learner_threads, layout.most_learner_threads) == ([(0,), (1,)], 1, 2)
    assert (plan(16).num_workers, plan(16).learner_threads, plan(16).most_learner_threads) == (9, 8, 16)
    assert plan(2, learner_threads=1).most_learner_threads == 1


def test_a_quota_sizes_the_run_however_big_the_host():
    small, limited = plan(2), plan(Cpus(tuple(range(64)), usable=2))
    assert small.as_flags() == limited.as_flags()
    assert len(limited.worker_cpus[0]) >= 32  # other containers share the host, so no one CPU is claimed


@pytest.mark.parametrize(
    ("cpus", "on_gpu", "async_rl"), list(itertools.product([1, 2, 3, 7, 12, 96], [False, True], [False, True]))
)
def test_defaults_fit_any_machine(cpus, on_gpu, async_rl):
    allowed = tuple(range(100, 100 + 2 * cpus, 2))
    layout = plan(Cpus(allowed, cpus), on_gpu, async_rl=async_rl)
    pinned = [cpu for share in layout.worker_cpus for cpu in share]
    assert len(set(pinned)) == len(pinned) and set(pinned) <= set(allowed) and all(layout.worker_cpus)
    assert max(layout.num_workers, layout.learner_threads) <= cpus
    in_flight = trajectories_in_flight(layout, async_rl=async_rl)
    assert in_flight >= 64 if async_rl else in_flight == 32


@pytest.mark.parametrize(("slots", "envs"), [(4, 8), (32, 1), (1000, 1)])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_vector_envs_are_not_multiplied_beyond_a_batch(slots, envs, on_gpu):
    layout = plan_layout(
        LayoutConfig(), 32, Cpus(tuple(range(64)), 64), on_gpu=on_gpu, has_images=False, agents_per_env=slots
    )
    assert layout.num_workers * layout.num_envs_per_worker == envs


def test_extra_workers_go_round_robin():
    assert sorted(plan(4, num_workers=8).worker_cpus) == [(cpu,) for cpu in (0, 0, 1, 1, 2, 2, 3, 3)]


@pytest.mark.parametrize("envs", [1, 3, 5, 8, 11, 50])
def test_the_smallest_backlog_can_always_fill_a_batch(envs):
    layout = plan(2, trajectories=8, num_workers=1, num_envs_per_worker=envs)
    most_already_taken = max(8 * batches % envs for batches in range(envs))
    assert trajectories_in_flight(layout, 8, num_batches_to_accumulate=1) - most_already_taken >= 8


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"jobs/cpu.max": "200000 100000\n", "jobs/mine/cpu.max": "800000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, files, quota):
    for name, text in {"membership": "0::/jobs/mine\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "membership") == quota
