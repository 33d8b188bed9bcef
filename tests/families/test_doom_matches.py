"""Doom between agents, on the multiplayer maps that ViZDoom ships."""

import itertools
import signal
import threading
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
import vizdoom
from running import PROMISED_SECONDS, RUN, SMALL_DOOM, Program, checkpoints, curve, wait_until

import sf_core
from sf_core import UsageError
from sf_envs.doom import make_doom_env, network
from sf_envs.doom.match import ENGINE_ERRORS
from sf_envs.doom.settings import DoomOptions

Variable = vizdoom.GameVariable
STILL, RUNNING = (0, 0, 0, 0, 0, 0, 10), (1, 0, 0, 0, 1, 0, 10)


def engines(processes):
    return [each for each in processes if each.name() == "vizdoom" and each.status() != psutil.STATUS_ZOMBIE]


def running_engines():
    return engines(psutil.Process().children())


def test_the_engines_play_one_game_and_the_survivor_wins():
    with make_doom_env("doom_multi_duel", DoomOptions(timelimit=0.1)) as env:
        env.reset(seed=0)
        for loser in (0, 1):  # it runs off its platform
            env.set_reward_shaping({"delta": {"DEATHCOUNT": (-3.0 - loser, 0)}, "selected_weapon": {}}, loser)
            actions, rewards = [RUNNING if seat == loser else STILL for seat in (0, 1)], []
            while not any((step := env.step(actions))[3]):
                rewards.append(step[1][loser])
                for variable in (Variable.PLAYER1_FRAGCOUNT, Variable.PLAYER2_FRAGCOUNT):
                    assert len({player.game.get_game_variable(variable) for player in env.players}) == 1
            assert len(rewards) == pytest.approx(6 * 35 / 4, abs=2) and set(rewards) == {0, -3 - loser}
            assert [info["true_objective"] for info in step[4]] == [loser, 1 - loser]
            lost, won = (step[4][seat]["episode_extra_stats"] for seat in (loser, 1 - loser))
            deaths = sum(map(bool, [*rewards, step[1][loser]]))
            assert (lost["deaths"], lost["frags"], lost["kills"], lost["place"]) == (deaths, -deaths, 0, 2)
            assert (won["deaths"], won["place"]) == (0, 1)


def test_the_ports_of_a_match_are_in_a_network_of_their_own(has_network_namespaces):
    if not has_network_namespaces:
        pytest.skip("this system forbids network namespaces")
    with make_doom_env("doom_multi_duel", DoomOptions()) as env:
        env.reset(seed=0)
        (network_of_the_match,) = {Path(f"/proc/{each.pid}/ns/net").readlink() for each in running_engines()}
        interfaces = Path(f"/proc/{running_engines()[0].pid}/net/dev").read_text().splitlines()[2:]
    assert network_of_the_match != Path("/proc/self/ns/net").readlink()
    assert [line.split(":")[0].strip() for line in interfaces if int(line.split()[2])] == ["lo"]


def test_a_match_that_cannot_be_isolated_is_refused(monkeypatch):
    Path("unshare").write_text("#!/bin/sh\necho 'unshare failed: Operation not permitted' >&2")
    Path("unshare").chmod(0o700)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    refusal = pytest.raises(UsageError, match=r"Operation not permitted.*--isolate_matches=False")
    with make_doom_env("doom_multi_duel", DoomOptions()) as env, refusal:
        env.reset(seed=0)
    assert not running_engines()


def test_a_match_moves_to_the_map_that_a_callback_sets():
    with make_doom_env("doom_dm", DoomOptions(num_agents=2)) as env:
        for name, rounds in (("map01", 0), ("map02", 50)):  # The first map has rockets alone, and the second a pistol.
            env.set_doom_map(name)
            env.reset(seed=0)
            assert [player.game.read("AMMO2") for player in env.players] == [rounds] * 2


def test_bots_join_a_match_of_four(stand_in_wads):
    (stand_in_wads / "freedm.wad").symlink_to(stand_in_wads / "dwango5.wad")
    with make_doom_env("doom_deathmatch_full", DoomOptions()) as env:
        env.reset(seed=0)
        for _ in range(20):
            observations = env.step([STILL] * 4)[0]
    assert [each["measurements"][6] for each in observations] == [np.float32(8 / 5)] * 4


def test_a_frozen_engine_ends_its_match(monkeypatch):
    with make_doom_env("doom_multi_duel", DoomOptions()) as env:
        env.reset(seed=0)
        monkeypatch.setattr(network, "STALL_SECONDS", 1)
        running_engines()[-1].suspend()
        with pytest.raises(ENGINE_ERRORS):
            env.step([STILL] * 2)
    assert not running_engines()


def test_two_runs_share_the_machine_and_a_lost_player_restarts_its_match_alone(stand_in_wads):
    flags = SMALL_DOOM | {"env": "doom_duel", "preset": "fast", "num_policies": 2, "timelimit": 0.05}
    flags |= {"experiment_summaries_interval": 0.2}
    with Program("sf_core", "train", **flags) as run, Program("sf_core", "train", **flags, experiment="b") as other:
        wait_until(lambda: curve("reward/reward", policy=1) and curve("train/loss", RUN.with_name("b")))
        before = engines(run.processes())
        before[0].kill()
        wait_until(lambda: "Restart 1 of" in run.output)
        updates = len(curve("train/loss"))
        wait_until(lambda: len(curve("train/loss")) > updates + 3 and len(engines(run.processes())) == 4)
        assert len(before) == 4 and len(set(before) & set(engines(run.processes()))) == 2
        assert "Restart" not in other.output and "Restart 2" not in run.output and "Waiting" not in run.output
        for program in (run, other):
            program.process.terminate()
            assert program.process.wait(PROMISED_SECONDS) == 128 + signal.SIGTERM
            wait_until(lambda program=program: not program.processes(), PROMISED_SECONDS)
    assert checkpoints(policy=0) and checkpoints(policy=1) and list(Path().iterdir()) == [Path("train_dir")]

    assert sf_core.main(["enjoy", "--players", "0", "1", "--save_video", "--max_num_episodes=1"]) == 0
    frames = imageio_ffmpeg.read_frames(str(RUN / "replay.mp4"))
    metadata = next(frames)
    frames.close()
    assert metadata["size"] == (960, 360) and metadata["duration"] == pytest.approx(3, abs=0.2)


def test_a_start_that_never_returns_is_tried_again(monkeypatch):
    def stuck_once(game):
        if next(calls) == 0:
            threading.Event().wait()
        if next(calls) == 2:  # the other player of that first try
            raise vizdoom.ViZDoomErrorException("lost")
        init(game)

    init, calls = vizdoom.DoomGame.init, itertools.count()
    monkeypatch.setattr(vizdoom.DoomGame, "init", stuck_once)
    with make_doom_env("doom_multi_duel", DoomOptions()) as env:
        env.reset(seed=0)
        assert len(env.step([STILL] * 2)[0]) == len(running_engines()) == 2
