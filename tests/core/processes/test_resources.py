"""Too little of something is coped with, or refused with the numbers."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from running import RECALL, TESTS, as_arguments, may_mount, pid_of, run_command
from toy_envs import frames

import sf_core
from sf_core.processes import machine

SHORT = RECALL | {"train_for_env_steps": 512}


def train_after(shell_command, flags, prefix=()):
    command = [*prefix, "sh", "-c", f'{shell_command} && exec "$@"', "sh", sys.executable, "-m", "sf_core", "train"]
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    return subprocess.run([*command, *as_arguments(flags)], capture_output=True, text=True, env=environment)


def train_with_shared_memory(size, **flags):
    """In a mount namespace of its own."""
    if not may_mount():
        pytest.skip("mount namespaces are not allowed")
    return train_after(f"mount -t tmpfs -o size={size} tmpfs /dev/shm", flags, ("unshare", "-rm"))


def test_64_envs_of_frames_need_no_room_in_dev_shm():
    layout = {"num_workers": 2, "num_envs_per_worker": 32, "num_epochs": 1, "encoder_conv_architecture": "convnet_tiny"}
    result = train_with_shared_memory("1m", env="toy_envs:frames", train_for_env_steps=2048, **layout)
    assert result.returncode == 0, result.stderr


def test_doom_engines_that_would_not_fit_are_refused():
    result = train_with_shared_memory("4m", env="doom_basic", num_workers=1, num_envs_per_worker=32)
    assert result.returncode == 2 and re.fullmatch(r"Error: .* needs 2 MiB .* of 4 MiB free.*\n", result.stderr)


def test_trajectories_that_would_not_fit_are_refused(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 64 << 20)
    # Two rollouts of 64 envs and a batch of 32, each 33 frames of 28,224 bytes, are 142 MiB.
    with pytest.raises(sf_core.UsageError, match=r"need 142 MiB .* 64 MiB of memory is free"):
        sf_core.train(
            frames, num_workers=2, num_envs_per_worker=32, rollout=32, batch_size=256, num_batches_per_epoch=4
        )
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("limit", "free"), [("max", 3 << 20), ("1000", 1000)])
def test_free_memory_heeds_the_container(tmp_path, monkeypatch, limit, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 << 20))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=1 << 20))
    files = {"own": "0::/a/b\n", "a/memory.max": limit}
    (tmp_path / "a").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.free_memory(tmp_path, tmp_path / "own") == free


def test_a_low_limit_on_open_files_is_raised_or_refused_with_a_number_that_suffices():
    flags = SHORT | {"num_workers": 12}
    refused = train_after("ulimit -n 64", flags)
    needed = re.fullmatch(
        r"Error: This run needs at least (\d+) open files, and the hard limit is 64.*\n", refused.stderr
    )
    assert refused.returncode == 2 and needed and not list(Path().iterdir())
    result = train_after(f"ulimit -Sn 64 && ulimit -Hn {needed[1]}", flags)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_quota_sizes_the_run_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(machine, "cgroup_quota", lambda: 2.0)
    assert run_command("train", **SHORT, set_workers_cpu_affinity=False) == 0
    output = capsys.readouterr().out
    assert "allows 2 of the 64 CPUs" in output and "2 workers" in output and "1 thread" in output


def test_a_run_does_not_pin_its_workers_where_another_has(capsys, monkeypatch):
    monkeypatch.setattr(machine, "CLAIM_NAME", f"{machine.CLAIM_NAME}/{os.getpid()}")  # other tests' runs come and go
    allowed, seen = sorted(os.sched_getaffinity(0)), set()

    def look(run):
        if run.env_steps < 2000:
            seen.add(tuple(psutil.Process(pid_of("rollout worker 0")).cpu_affinity()))

    with machine.claiming(allowed[-1:]):
        sf_core.train(**SHORT | {"train_for_env_steps": 4000}, num_workers=len(allowed), callback=look)
    assert seen == {tuple(allowed)} and "Another run has pinned" in capsys.readouterr().out
