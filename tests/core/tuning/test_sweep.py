import atexit
import json
import os
import re
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import stand_in_slurm
from running import (
    PROMISED_SECONDS,
    RECALL,
    Program,
    as_arguments,
    checkpoints,
    curve,
    run_program,
    train_quickly,
    wait_until,
)
from toy_envs import Steady

import sf_core
from sf_core.processes.machine import Cpus
from sf_core.storage.summaries import Point, Summaries
from sf_core.tuning import group
from sf_core.tuning.report import aligned

SWEEP = Path("train_dir/sweep")
SHARED = {name: value for name, value in RECALL.items() if name not in ("learning_rate", "seed")} | {
    "serial_mode": True
}

# It stands in for training where only the sweep's own work is in question.
RECORDER = """
import json, os, pathlib, sys
given = dict(each[2:].partition("=")[::2] for each in sys.argv[1:] if each.startswith("--"))
run = pathlib.Path(given["train_dir"], given["experiment"])
seen = {"arguments": sys.argv[1:], "cpus": list(os.sched_getaffinity(0)), "gpu": os.getenv("CUDA_VISIBLE_DEVICES")}
with (run / "seen").open("a") as file:
    print(json.dumps(seen), file=file)
(run / "checkpoint_p0").mkdir(exist_ok=True)
(run / "checkpoint_p0" / "a.pth").touch()
sys.exit(given.get("gamma") == "0.5" and not pathlib.Path("recovered").exists())
"""


@pytest.fixture
def sweep(monkeypatch):
    """Runs one with the recorder. Returns the exit status, and what each run has been started with."""
    Path("recorder.py").write_text(RECORDER)
    monkeypatch.setattr("sf_core.tuning.report.report", lambda *arguments: None)

    def run(*arguments):
        status = sf_core.main(["sweep", *arguments, "--train_script=recorder"])
        files = Path().glob("train_dir/**/seen")
        return status, {"/".join(f.parts[2:-1]): [*map(json.loads, f.read_text().splitlines())] for f in files}

    return run


def starts(seen):
    return {name: len(each) for name, each in seen.items()}


def test_a_failed_run_stops_no_other_and_is_the_only_one_to_run_again(sweep, capsys):
    grid = "--grid", "gamma=0.5,0.9", "--num_seeds=2", "--max_parallel=1"
    status, seen = sweep(*grid, "--train_for_env_steps=10")
    names = [f"gamma={gamma}/seed={seed}" for gamma in (0.5, 0.9) for seed in (1, 2)]
    assert status == 1 and starts(seen) == dict.fromkeys(names, 1) and "2 of 4 runs failed" in capsys.readouterr().err
    Path("recovered").touch()
    status, seen = sweep(*grid, "--train_for_env_steps=10")
    assert status == 0 and starts(seen) == dict(zip(names, (2, 2, 1, 1), strict=True))
    assert starts(sweep(*grid, "--train_for_env_steps=20")[1]) == dict(zip(names, (3, 3, 2, 2), strict=True))

    assert sweep(*grid, "--train_for_env_steps=20", "--rollout=8")[0] == 2
    assert "trained with --rollout at the default, not 8" in capsys.readouterr().err


def test_runs_side_by_side_share_out_the_cpus_and_gpus(sweep, monkeypatch):
    monkeypatch.setattr(group, "visible_gpus", lambda: ["3", "5"])
    before = os.sched_getaffinity(0)
    (first,), (second,) = sweep("--num_seeds=2", "--train_for_seconds=1")[1].values()
    assert {first["gpu"], second["gpu"]} == {"3", "5"} and os.sched_getaffinity(0) == before
    assert set(first["cpus"]).isdisjoint(second["cpus"]) == (Cpus.detect().usable > 1)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_what_flags_give_and_typed_flags_win(sweep, encoding, newline):
    text = """train_for_env_steps = 1e3
        use_rnn = true  # a comment
        gamma = 0.7
        [grid]
        encoder_mlp_layers = [[8], [4, 4]]
        rollout = [8, 16]
    """
    Path("sizes.toml").write_text(text, encoding, newline=newline)
    status, seen = sweep("sizes.toml", "--rollout=4", "--grid", "gamma=0.9")
    assert status == 0 and seen.keys() == {f"encoder_mlp_layers={size},gamma=0.9/seed=1" for size in ("8", "4x4")}
    arguments = " ".join(seen["encoder_mlp_layers=4x4,gamma=0.9/seed=1"][0]["arguments"])
    expected = "--train_for_env_steps=1000", "--use_rnn=True", "--rollout=4", "layers 4 4 ", "--experiment=sizes/"
    assert all(each in arguments for each in expected)


def test_values_stay_text_and_inside_the_sweeps_folder(sweep):
    values = ["../../x", ".._.._x", "$(touch made); a b", "long" * 100]
    status, seen = sweep("--train_for_seconds=1", "--grid", f"save_best_metric={json.dumps(values)}")
    assert status == 0 and len(seen) == 4 and not Path("made").exists() and not Path("x").exists()
    given = {argument for (start,) in seen.values() for argument in start["arguments"]}
    assert given >= {f"--save_best_metric={value}" for value in values}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--grid lerning_rate=1,2", "Did you mean --learning_rate"),
        ("--grid gamma=0.9,2", "--gamma must be at most 1"),
        ("--grid rollout=32,48", "In the run rollout=48/seed=1: --batch_size"),
        ("--grid env_kwargs=[]", "no value"),
        ("--gamma=0.9 --grid gamma=0.5,0.6", "also in the grid"),
        ("--grid experiment=a,b", "cannot vary experiment"),
        ("--grid seed=1,2 --num_seeds=2", "lists seeds"),
        ("--restart_behavior=overwrite", "always resumes"),
        ("--num_seeds=1e6", "limit is 10,000"),
        ("--env=CartPol-v1", "CartPole"),
        ("missing.toml", "no file missing.toml"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(arguments, message, capsys):
    env = [] if "--env=" in arguments else ["--env=CartPole-v1"]
    assert sf_core.main(["sweep", *arguments.split(), *env, "--train_for_env_steps=10"]) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())


def test_a_stopped_sweep_saves_then_resumes_and_ranks_the_rate_that_learns_first():
    arguments = "sweep", "--grid", "learning_rate=0,3e-3", "--max_parallel=2", "--experiment_summaries_interval=0.1"
    runs = [SWEEP / f"learning_rate={rate}" / "seed=1" for rate in (0.003, 0.0)]
    with Program("sf_core", *arguments, **SHARED | {"train_for_env_steps": 10**9}) as program:
        wait_until(lambda: all(curve("perf/_fps", run) for run in runs))
        assert sf_core.main([*arguments, *as_arguments(SHARED)]) == 2
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(PROMISED_SECONDS) == 130
        wait_until(lambda: not program.processes(), 5)
    budget = 20_000 + max(checkpoints(run=run)[-1]["env_steps"] for run in runs)
    status, output = run_program("sf_core", *arguments, **SHARED | {"train_for_env_steps": budget})
    assert status == 0 and re.findall(r"^ +\d .* learning_rate=(\S+)$", output, re.MULTILINE) == ["0.003", "0.0"]
    assert all("Resuming from" in (run / "sf_log.txt").read_text() for run in runs) and (SWEEP / "report.png").exists()


def test_a_preempted_slurm_job_saves_and_is_requeued(monkeypatch, tmp_path):
    queue = stand_in_slurm.install(tmp_path / "slurm", monkeypatch)
    flags = SHARED | {"train_for_env_steps": 10**9, "train_for_seconds": 3, "experiment_summaries_interval": 0.1}
    slurm = "--backend=slurm", "--slurm_partition=long", "--slurm_options", "mem=1G"
    with Program("sf_core", "sweep", *slurm, "--num_seeds=2", **flags) as program:
        wait_until(lambda: curve("perf/_fps", SWEEP / "seed=1"))
        task = psutil.Process(int((queue / "7_0").read_text()))
        for process in (*task.children(recursive=True), task):  # as Slurm does
            process.send_signal(signal.SIGUSR2)
        assert program.wait() == 0, program.output
    logs = [(SWEEP / f"seed={seed}" / "sf_log.txt").read_text() for seed in (1, 2)]
    assert re.search(r"Stopping on SIGTERM.*Saved.*Resuming from", logs[0], re.DOTALL) and "Resuming" not in logs[1]
    assert {"#SBATCH --partition=long", "#SBATCH --mem=1G"} <= set((queue / "script7").read_text().splitlines())


def write_run(name, last, **config):
    (run := Path("runs", name)).mkdir(parents=True)
    (run / "config.json").write_text(json.dumps({"env": "A", "seed": name, "versions": {}, "cli_args": {}} | config))
    summaries = Summaries(run / ".summary" / "0", 0)
    summaries.write([("reward/reward", 0, 100), ("reward/reward", last, 200)])
    summaries.close()


def test_a_report_groups_seeds_and_ranks_each_env_apart(capsys):
    for name, last in (("a", 1), ("b", 3), ("deep/c", 8)):
        write_run(name, last, gamma=0.9, num_workers=last)
    write_run("d", 5, gamma=0.5)
    write_run("e", 99, env="B $x^$")
    assert sf_core.main(["report", "runs", "runs/a", "--output=ranking.svg"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    # The deviation of 1, 3 and 8 is the root of (9 + 1 + 16) / 2. Times 4.303 / sqrt(3), it is the margin of 8.96.
    assert lines == [
        "1 5.00 - 5.00 5.00 1 200 - gamma=0.5",
        "2 4.00 3.61 1.00 8.00 3 200 -4.96 to 12.96 gamma=0.9",
        "1 99.00 - 99.00 99.00 1 200 - all",
    ]
    assert "2. gamma=0.9" in Path("ranking.svg").read_text()
    assert sf_core.main(["report", "runs", "--metric=rewards"]) == sf_core.main(["report", "nowhere"]) == 2


def test_curves_are_compared_on_the_frames_that_all_span():
    frames, values = aligned([[Point(0, 0, 0), Point(10, 10, 0)], [Point(2, 4, 0), Point(6, 0, 0), Point(14, 8, 0)]])
    assert (frames.tolist(), values.tolist()) == ([2, 6, 10], [[2, 6, 10], [4, 0, 4]])


def test_none_in_a_grid_overrides_a_preset(sweep):
    _, seen = sweep("--grid", "final_gamma=None,0.9", "--preset=fast", "--train_for_env_steps=10")
    assert "--final_gamma=None" in seen["final_gamma=None/seed=1"][0]["arguments"]


def test_the_runs_of_a_killed_sweep_save_and_end():
    with Program("sf_core", "sweep", **SHARED | {"train_for_env_steps": 10**9}) as program:
        wait_until(lambda: curve("perf/_fps", SWEEP / "seed=1"))
        program.process.kill()
        wait_until(lambda: not program.processes(), PROMISED_SECONDS)
    assert checkpoints(run=SWEEP / "seed=1")


def test_a_slurm_job_fails_with_its_run_and_inherits_no_enclosing_job(monkeypatch, tmp_path):
    queue = stand_in_slurm.install(tmp_path / "slurm", monkeypatch)
    Path("recorder.py").write_text(RECORDER)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "outer")
    flags = {"backend": "slurm", "train_script": "recorder", "gamma": 0.5, "train_for_env_steps": 1}
    assert run_program("sf_core", "sweep", "--num_seeds=2", **flags)[0] == 1
    assert set(re.findall(r"(\w+)=outer", (queue / "environment").read_text())) == {"SLURM_CONF", "SBATCH_ACCOUNT"}
    assert (queue / "status7_0").read_text() == "1\n"


def ranked(capsys, *arguments):
    """The number of runs and the setting of each row of a report, under each env's name."""
    capsys.readouterr()
    assert sf_core.main(["report", *arguments]) == 0
    tables = re.findall(r"^(.*), by the .*\nRank.*\n((?: .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return {env: sorted(int(row.split()[5]) for row in rows.splitlines()) for env, rows in tables}


def test_a_report_tells_runs_apart_by_their_code(capsys):
    def stop(run):
        pass

    makers = [lambda: Steady(pay=1), lambda: Steady(pay=1), lambda: Steady(pay=2), lambda: gym.make("CartPole-v1")]
    makers += [lambda: gym.wrappers.TimeLimit(Steady(pay=1), 3), lambda: gym.make("CartPole-v1", max_episode_steps=9)]
    for seed, make in enumerate(makers):
        train_quickly(make, 256, seed=seed, experiment=f"run{seed}", num_envs_per_worker=2)
    train_quickly(makers[0], 256, seed=9, experiment="called", num_envs_per_worker=2, callback=stop)
    assert ranked(capsys, "train_dir", "--metric=len") == {"Steady": [1, 1, 1, 2], "CartPole-v1": [1, 1]}

    for config in Path("train_dir").glob("run*/config.json"):  # as the first release saved them
        config.write_text(
            json.dumps({k: v for k, v in json.loads(config.read_text()).items() if "code" not in k and k != "identity"})
        )
    assert ranked(capsys, *map(str, Path("train_dir").glob("run*"))) == {"<lambda>": [6]}


def test_a_flag_that_an_older_run_lacks_does_not_set_it_apart(capsys):
    write_run("old", 1)
    write_run("new", 2, env_wrappers=[], rescale_actions=False, quiet=True, cli_args={"quiet": True})
    write_run("other", 3, stats_avg=5)
    assert ranked(capsys, "runs") == {"A": [1, 2]}


def test_a_callback_has_random_numbers_of_its_own_in_each_run_and_is_cleaned_up_after():
    def note(run):
        atexit.register(Path(f"drew {np.random.random()}").touch)
        run.stop()

    arguments = as_arguments({"env": "CartPole-v1", "train_for_env_steps": 256, "num_seeds": 2, "quiet": True})
    assert sf_core.main(["sweep", *arguments], callback=note) == 0
    assert len(list(Path().glob("drew *"))) == 2


LOGGING_ENV = """
import atexit, gc
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

atexit.unregister(gc.freeze)  # Only the tests' programs have that.
log = open("env.log", "a")

class Logging(CartPoleEnv):
    def close(self):
        log.write("closed\\n")

gym.register("Logging-v0", Logging, max_episode_steps=20)
"""


def test_a_serial_run_flushes_a_file_that_its_env_left_open():
    Path("logging_env.py").write_text(LOGGING_ENV)
    flags = {"env": "logging_env:Logging-v0", "train_for_env_steps": 256, "serial_mode": True, "num_seeds": 1}
    assert run_program("sf_core", "sweep", **flags)[0] == 0
    assert "closed" in Path("env.log").read_text()


def test_a_sweep_takes_its_env_as_code():
    arguments = as_arguments({"train_for_env_steps": 256, "serial_mode": True, "quiet": True})
    assert sf_core.main(["sweep", *arguments], env=lambda: Steady(pay=3)) == 0
    assert curve("reward/reward", SWEEP / "seed=1")[-1] == 15


def test_a_seed_that_never_reported_a_success_counts_as_zero(capsys):
    for name in "abc":
        write_run(name, 1)
    summaries = Summaries(Path("runs/a/.summary/0"), 200)
    summaries.write([("policy_stats/avg_is_success", 0.9, 200)])
    summaries.close()
    assert sf_core.main(["report", "runs", "--metric=is_success"]) == 0
    assert re.search(r"^ +1 +0.30 +0.52 +0.00 +0.90 +3 ", capsys.readouterr().out, re.MULTILINE)
