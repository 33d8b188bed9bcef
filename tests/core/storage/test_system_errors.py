"""A fault of the machine gets one line that names it, and loses nothing."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from running import AIM, RUN, checkpoints, pid_of, run_command, run_program, train_quickly
from toy_envs import Wage

import sf_core
from sf_core import RunError, UsageError, files
from sf_core.learning.replay_buffer import ReplayBuffer
from sf_core.storage.folder import parse_toml

# Modes bind root too, once it has given up these two capabilities.
AS_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)


def test_weights_are_saved_before_the_buffer_whose_failure_fails_the_run(monkeypatch):
    def fill_the_disk(self, folder):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ReplayBuffer, "save", fill_the_disk)
    with pytest.raises(RunError, match="No space left"):
        sf_core.train(**AIM | {"train_for_env_steps": 64}, serial_mode=True)
    assert checkpoints()[-1]["env_steps"] == 64


@pytest.mark.skipif(bool(AS_USER) and not shutil.which("setpriv"), reason="root may read anything")
@pytest.mark.parametrize(
    ("pattern", "mode", "command"),
    [("checkpoint_p0/*512.pth", 0, "enjoy"), ("checkpoint_p0", 0o555, "train"), ("config.json", 0, "train")],
)
def test_a_denied_permission_is_named(pattern, mode, command):
    for budget in (256, 512):
        train_quickly("toy_envs:Wage", budget)
    (path,) = RUN.glob(pattern)
    path.chmod(mode)
    status, output = run_program(
        "sf_core", command, *["--train_for_env_steps=999"] * (command == "train"), prefix=AS_USER
    )
    path.chmod(0o755)
    assert status and len(output.splitlines()) == 1 and "Permission denied. Change its owner" in output, output


def test_trajectories_beyond_the_address_space_are_refused(monkeypatch):
    limits = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1, 1) if kind == resource.RLIMIT_AS else limits(kind))
    with pytest.raises(UsageError, match="ulimit -v"):
        train_quickly(Wage, 256)


def test_a_lack_of_memory_in_a_worker_is_one_line():
    with pytest.raises(RunError, match=r"^[^\n]*Memory ran out[^\n]*$"):
        sf_core.train(lambda: Wage(np.zeros(2**50)), train_for_env_steps=256)


@pytest.mark.parametrize("part", ["a", '"a.b"', "'a' ", r'"\""'])
@pytest.mark.parametrize("form", ["{}x = 1", "[{}x]", "t = {{ {}x = 1 }}"])
def test_a_deep_key_is_refused_before_it_is_parsed(part, form):
    assert parse_toml(form.format(f"{part}." * 3))
    with pytest.raises(ValueError, match="nested more than"):
        parse_toml(form.format(f"{part}." * 50_000))


def test_a_run_outlives_its_working_directory_and_a_new_command_says_that_it_is_gone(tmp_path, capsys):
    (tmp_path / "gone").mkdir()
    os.chdir("gone")
    flags = {"experiment_dir": tmp_path / "run", "serial_mode": False}
    result = train_quickly(Wage, 512, callback=lambda run: shutil.rmtree(tmp_path / "gone", True), **flags)
    assert result.mean_reward == 21  # from a process that was started afterwards
    assert run_command("train", **flags) == 2 and "working directory has been deleted" in capsys.readouterr().err


def test_a_trainer_whose_name_is_taken_goes_on_beside_it():
    def move_and_replace(run):
        if not Path("moved").exists():
            RUN.rename("moved")
            train_quickly(lambda: Wage(1.0), 256)

    result = train_quickly(Wage, 1024, callback=move_and_replace)
    assert result.run_dir.name != RUN.name and (
        result.mean_reward,
        checkpoints(run=result.run_dir)[-1]["env_steps"],
    ) == (21, 1024)
    assert [each["env_steps"] for each in checkpoints()] == [256]


@pytest.mark.filterwarnings("ignore")
def test_without_flock_a_marker_is_renewed_and_expires(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(files, "RENEWAL_SECONDS", 0.01)
    with files.locked(file := Path("run/.lock"), "trainer"):
        marker, _ = file.read_text(), os.utime(file, (0, 0))
        while file.stat().st_mtime == 0:
            time.sleep(0.01)
    file.write_text(marker.replace(os.uname().nodename, "another-node"))
    with pytest.raises(UsageError, match=r"delete run/\.lock"), files.locked(file, "trainer"):
        pass
    os.utime(file, (0, 0))
    with files.locked(file, "trainer"):
        assert "another-node" not in file.read_text()


@pytest.mark.parametrize("loses_its_learner", [False, True])
def test_a_run_neither_reads_nor_writes_the_run_that_took_its_name(loses_its_learner, capsys):
    other = train_quickly(Wage, 4096, experiment="other", save_best_after=0, stats_avg=5).run_dir
    before = {path.relative_to(other): path.read_bytes() for path in other.rglob("*") if path.is_file()}

    def swap(run):
        if other.exists():
            learner = pid_of("learner")
            RUN.rename("moved")
            other.rename(RUN)
            if loses_its_learner:
                os.kill(learner, signal.SIGKILL)

    capsys.readouterr()
    flags = {"serial_mode": False, "num_workers": 1, "callback": swap, "compile": "off"}
    if loses_its_learner:
        with pytest.raises(RunError, match="another run has taken its folder"):
            train_quickly(lambda: Wage(1.0), 10**9, **flags)
    else:
        assert train_quickly(lambda: Wage(1.0), 50_000, **flags).mean_reward == 7
    assert "The best checkpoint" not in capsys.readouterr().out
    assert {path.relative_to(RUN): path.read_bytes() for path in RUN.rglob("*") if path.is_file()} == before
