"""A run's files survive a full disk, start another run, and are safe to take from a stranger."""

import json
import os
import resource
import signal
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from running import RECALL, RUN, checkpoints, curve, pid_of, run_command

import sf_core
from sf_core.storage.checkpoint_format import NO_BEST

SHORT = RECALL | {"train_for_env_steps": 1024, "serial_mode": True}
MORE = SHORT | {"train_for_env_steps": 26_000}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_fails_the_run_and_loses_no_checkpoint(recall_run, capsys):
    before, unlimited = contents(RUN / "checkpoint_p0"), resource.RLIM_INFINITY

    def fill_the_disk(run):
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] == unlimited:
            for process in (psutil.Process(), psutil.Process(pid_of("learner"))):
                process.rlimit(psutil.RLIMIT_FSIZE, (2000, unlimited))

    saving = ["--save_every_sec=0.1", "--experiment_summaries_interval=0.1", "--save_best_after=1e9"]
    previous = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with capsys.disabled(), pytest.MonkeyPatch.context() as patch:  # captured output is a file too
            said = []
            patch.setattr("builtins.print", lambda text, **_: said.append(text))
            arguments = ["train", f"--env={RECALL['env']}", "--train_for_env_steps=1e9", "--compile=off", *saving]
            status = sf_core.main(arguments, callback=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        signal.signal(signal.SIGXFSZ, previous)
    output = "\n".join(said)
    assert "Traceback" not in output and status == 1, output
    assert said[-1].startswith("Error: The learner stopped. Cannot write") and "File too large. Raise" in said[-1]
    assert set(before.values()) & set(contents(RUN / "checkpoint_p0").values())
    assert not list(RUN.glob("checkpoint_p0/.*")) and sf_core.load_policy(RUN)


def test_a_flipped_bit_is_noticed_and_the_file_outlives_its_successor(recall_run, capsys):
    assert run_command("train", **MORE) == 0
    latest = max(RUN.glob("checkpoint_p0/checkpoint_*"))
    for best in RUN.glob("checkpoint_p0/best_*"):  # the run would go on from one that is as recent
        best.unlink()
    damaged = bytearray(latest.read_bytes())
    damaged[damaged.index(checkpoints()[-1]["model"]["critic_linear.weight"].numpy().tobytes())] ^= 1
    latest.write_bytes(damaged)
    capsys.readouterr()
    assert run_command("train", **MORE) == 0
    output = capsys.readouterr()
    assert f"Skipping {latest.absolute()}: it is damaged" in output.err and "at 25,088 frames" in output.out
    assert latest.with_suffix(".damaged").read_bytes() == damaged != latest.read_bytes()


def test_a_resume_carries_on_the_curves_and_an_adaptive_rate():
    flags = SHORT | {
        "lr_schedule": "kl_adaptive_minibatch",
        "learning_rate": 1e-6,
        "experiment_summaries_interval": 1e-6,
    }
    assert run_command("train", **flags) == 0
    assert run_command("train", **flags | {"train_for_env_steps": 2048}) == 0
    assert curve("train/lr") == pytest.approx([1e-6 * 1.5**step for step in range(1, 9)])


@pytest.mark.parametrize("whole_run", [True, False])
def test_a_warm_start_takes_the_weights_and_nothing_that_counts(recall_run, whole_run):
    before, (source,), new = contents(RUN), checkpoints(), RUN.with_name("new")
    flags = {"env": RECALL["env"], "train_for_env_steps": 512, "serial_mode": True, "experiment": "new"}
    flags["warm_start"] = RUN if whole_run else max(RUN.glob("checkpoint_p0/checkpoint_*"))
    assert sf_core.train(**flags).mean_reward > 0.9
    first, last = checkpoints(run=new)
    assert all(torch.equal(tensor, source["model"][name]) for name, tensor in first["model"].items())
    assert (first["env_steps"], first["best_performance"], last["optimizer"]["state"][0]["step"]) == (0, NO_BEST, 2)
    assert sf_core.train(**flags | {"train_for_env_steps": 768}).env_steps == 768  # the same command resumes
    assert checkpoints(run=new)[-1]["optimizer"]["state"][0]["step"] == 3 and contents(RUN) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"experiment": "new", "warm_start": "train_dir/default_experimen"},
            "Did you mean train_dir/default_experiment?",
        ),
        ({"experiment": "new", "warm_start": RUN, "rnn_size": 8}, "does not fit"),
        ({"experiment": "new", "warm_start": RUN / "sf_log.txt"}, "cannot be loaded"),
        ({"warm_start": RUN, "restart_behavior": "overwrite"}, "would be cleared"),
    ],
)
def test_a_bad_warm_start_changes_nothing(recall_run, flags, message, capsys):
    before = contents(Path())
    assert run_command("train", **SHORT | flags) == 2
    assert message in capsys.readouterr().err and contents(Path()) == before


@pytest.mark.parametrize("name", ["checkpoint_p0/milestones", "checkpoint_p0", ".summary", ".lock", "sf_log.txt"])
def test_a_link_in_a_run_leads_no_write_outside(recall_run, name):
    outside, link = Path("outside").absolute(), RUN / name
    outside.mkdir()
    link.rename(outside / "it") if link.exists() else (outside / "it").mkdir()
    link.symlink_to(outside / "it")
    before = contents(outside)
    assert run_command("train", **MORE, save_milestones_sec=1e-3, keep_checkpoints=1) == 2 * (name != "sf_log.txt")
    assert contents(outside) == before


@pytest.mark.parametrize("through_a_link", [True, False])
def test_overwrite_deletes_nothing_outside_train_dir_and_no_other_run(recall_run, through_a_link):
    if through_a_link:
        Path("elsewhere").mkdir()
        Path("elsewhere/link").symlink_to(recall_run.parent)
    else:
        (RUN / "inner" / "checkpoint_p0").mkdir(parents=True)
    place = {"train_dir": "elsewhere", "experiment": "link/default_experiment"} if through_a_link else {}
    assert run_command("train", **SHORT, **place, restart_behavior="overwrite") == 2
    assert checkpoints()


def nested(depth, width=1):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"notes": "x" * 2**20}, "the limit is 1 MiB"),
        ({"notes": nested(40)}, "nested more than 32 deep"),
        ({"rnn_size": 10**9}, "at most 16384"),
        ({"encoder_mlp_layers": [8] * 10_000}, "at most 64 values"),
    ],
)
def test_a_config_past_a_limit_is_refused(recall_run, change, message):
    (RUN / "config.json").write_text(json.dumps(json.loads((RUN / "config.json").read_text()) | change))
    with pytest.raises(sf_core.UsageError, match=message):
        sf_core.load_policy(RUN)


HUGE_BOX = {"type": "Box", "shape": [10**6, 10**6], "dtype": "uint8", "low": 0, "high": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {"notes": nested(40)}, "nested more than 32 deep"),
        (lambda saved: {"notes": nested(20, 10)}, "more than 2,000,000 values"),
        (lambda saved: {"notes": "x" * 2**25}, "the limit is 32 MiB"),
        (lambda saved: {"model": {"w": torch.zeros(1).expand(10**12)}}, "the limit is 16,384 MiB"),
        (lambda saved: {"model": {"w": torch.tensor(torch.nan)}}, "its w is not a tensor of finite numbers"),
        (lambda saved: {"spaces": saved["spaces"] | {"observation": HUGE_BOX}}, "spaces are malformed or too large"),
        (lambda saved: {"spaces": 3}, "spaces are malformed"),
        (lambda saved: {"best_performance": "good"}, "best_performance is malformed"),
        (lambda saved: {"optimizer": {"state": {0: {}}}}, "optimiser state does not fit"),
    ],
)
def test_a_checkpoint_past_a_limit_or_malformed_is_refused(recall_run, change, message):
    (saved,) = checkpoints()
    for path in RUN.glob("checkpoint_p0/*.pth"):
        torch.save(saved | change(saved), path)
    with pytest.raises(sf_core.UsageError, match=message):
        sf_core.train(**MORE)


def test_a_compressed_archive_or_a_pipe_is_not_read(recall_run, capsys):
    os.mkfifo(RUN / "checkpoint_p0" / "pipe.pth")
    with zipfile.ZipFile(RUN / "checkpoint_p0" / "bomb.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**7))
    assert sf_core.load_policy(RUN) and capsys.readouterr().err.count("Skipping") == 2
