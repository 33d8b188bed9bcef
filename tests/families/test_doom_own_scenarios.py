"""Scenarios from a .cfg file, and the senses, shaping and levels that any scenario takes."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import vizdoom
from gymnasium import spaces
from running import RUN, checkpoints, curve, run_command

import sf_core
from sf_core import UsageError
from sf_core.config.flags import build_section
from sf_envs.doom import make_doom_env
from sf_envs.doom.maps import Maps
from sf_envs.doom.settings import DoomOptions

SHIPPED = Path(vizdoom.scenarios_path)
TINY = {"preset": "fast", "serial_mode": True, "num_envs_per_worker": 2, "batch_size": 32}
TINY |= {"train_for_env_steps": 512, "score_episodes": 0}
HALL = """# A hall of my own
doom_scenario_path = my hall.wad
living_reward = -0.5
episode_timeout = 40
available_buttons = {
    ATTACK TURN_RIGHT TURN_LEFT
}
available_game_variables = { HEALTH AMMO2 }
mode = SPECTATOR
"""
FORWARD = (0, 1, 0, 0)


def make(name, **flags):
    return make_doom_env(str(name), build_section(DoomOptions, flags))


def play(env, action, seed=0):
    env.reset(seed=seed)
    steps = [env.step(action)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return steps


@pytest.fixture
def hall():
    folder = Path("my maps")
    folder.mkdir()
    shutil.copy(SHIPPED / "basic.wad", folder / "my hall.wad")
    (folder / "hall.cfg").write_text(HALL)
    return folder / "hall.cfg"


@pytest.mark.parametrize(
    "saved",
    [
        HALL.encode(),
        HALL.replace("\n", "\r\n").encode("utf-8-sig"),
        HALL.encode("utf-16"),
        HALL.replace(" = ", "\xa0=\xa0").encode(),
        HALL.replace("own", "café").encode("cp1252"),
        HALL.replace("my hall.wad", '"..\\my maps\\My Hall.WAD"').encode(),
        HALL.replace("my hall.wad", "C:\\Doom\\my hall.wad").encode(),
    ],
)
def test_a_file_gives_the_buttons_variables_rewards_and_time_limit(hall, saved):
    hall.write_bytes(saved)
    with make(hall) as env:
        assert env.action_space == spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])
        assert env.get_action_meanings() == ["NOOP", "TURN_LEFT", "TURN_RIGHT", "NOOP", "ATTACK"]
        steps = play(env, (0, 0))
    assert [step[1] for step in steps] == [-2] * 10 and steps[-1][3]
    assert steps[-1][0]["measurements"].tolist() == [100, 50]


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in SHIPPED.glob("*.cfg")} - {"doom", "doom2", "learning", "multi", "oblige"})
)
def test_vizdooms_own_files_play(name):
    flags = {"num_bots": 1} if name in ("cig", "multi_duel") else {}
    try:
        env = make(SHIPPED / f"{name}.cfg", **flags)
    except UsageError as error:
        assert "OpenAL" in str(error)
        pytest.skip("OpenAL is not installed")
    with env:
        env.reset(seed=0)
        env.action_space.seed(0)
        assert all(env.step(env.action_space.sample())[0] in env.observation_space for _ in range(3))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("my hall.wad", "lost.wad", "names lost.wad, but there is no"),
        ("my hall.wad", "hall.cfg", "is not a WAD"),
        ("my hall.wad", "cig.wad", "no start for a lone player"),
        ("mode = SPECTATOR", "doom_map = map02", "has no map 'map02'. Choose --doom_map from: map01."),
        ("living_reward", "livin_reward", "Unsupported key: livin_reward in line #3"),
        ("ATTACK", "ATACK", "Unsupported value in lines 5-7: atack"),
        ("available_buttons = {\n    ATTACK TURN_RIGHT TURN_LEFT\n}", "", "no buttons"),
        ("mode = SPECTATOR", "game_args = -host 2", "Use --num_agents"),
    ],
)
def test_a_faulty_file_gets_one_line(hall, old, new, message, capfd):
    hall.write_text(HALL.replace(old, new))
    assert run_command("train", env=hall, **TINY) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and not RUN.exists()


def test_a_run_keeps_its_scenario_wherever_either_is_moved(hall, capsys):
    assert run_command("train", env=hall, **TINY) == 0
    shutil.rmtree(hall.parent)
    run = Path(shutil.copytree(RUN, "elsewhere/run"))
    shutil.rmtree(RUN)
    assert sf_core.train(experiment_dir=run, train_for_env_steps=1024, serial_mode=True).env_steps == 1024
    sf_core.train(warm_start=run, experiment="next", serial_mode=True, train_for_env_steps=1, score_episodes=0)
    assert b"avc1" in sf_core.record_video("train_dir/next").read_bytes()

    copy = run / "env_files" / "hall.cfg"
    copy.write_text(HALL.replace("-0.5", "0") + "game_args = +logfile stolen")
    with pytest.raises(UsageError, match=r"from elsewhere\. If you trust it, type --env="):
        sf_core.record_video(run)


def test_only_the_agents_own_episodes_are_recorded(hall):
    assert run_command("train", env=hall, **TINY) == 0
    assert run_command("enjoy", record_to="demos", max_num_episodes=2) == 0
    assert sorted(path.name for path in Path("demos").iterdir()) == ["e000.lmp", "e001.lmp"]


def test_an_edited_scenario_is_another_experiment_or_a_new_stage(hall, capsys):
    assert run_command("train", env=hall, **TINY) == 0
    hall.write_text(HALL.replace("= 40", "= 80"))
    assert run_command("train", env=hall, **TINY) == 0
    assert checkpoints(run=RUN.with_name("default_experiment_2"))
    further = TINY | {"env": hall, "experiment": RUN.name, "train_for_env_steps": 1024}
    assert run_command("train", **further) == 2 and "with other contents" in capsys.readouterr().err
    assert run_command("train", **further, next_stage=True) == 0
    for run, frames in ((RUN, 80), (RUN / "stages" / "1", 40)):
        episodes = sf_core.evaluate(run, 6, seed=0, num_workers=1).episodes
        assert max(episode["len"] for episode in episodes) == frames


def test_an_agent_is_not_played_or_resumed_with_as_many_other_buttons(hall, capsys):
    assert run_command("train", env=hall, **TINY) == 0
    hall.write_text(HALL.replace("ATTACK", "USE"))
    further = TINY | {"experiment": RUN.name, "train_for_env_steps": 1024, "next_stage": True}
    for command, flags in (("enjoy", {}), ("train", further)):
        assert run_command(command, env=hall, **flags) == 2
        assert "NOOP ATTACK, and this env has NOOP TURN_LEFT TURN_RIGHT NOOP USE" in capsys.readouterr().err


def test_each_sense_shows_what_the_engine_has():
    flags = {"res_w": 160, "res_h": 120, "senses": ["depth", "labels", "automap"], "game_variables": ["position_y"]}
    with make("doom_basic", **flags) as env, make("doom_basic", res_w=160, res_h=120) as plain:
        colours = set()
        for seed in (0, 1):
            obs, _ = env.reset(seed=seed)
            state = env.game.get_state()
            assert obs in env.observation_space and (obs["obs"] == plain.reset(seed=seed)[0]).all()
            assert (obs["depth"][0] == state.depth_buffer).all() and state.depth_buffer.std() > 5
            assert (obs["automap"].transpose(1, 2, 0) == state.automap_buffer).all()
            assert obs["measurements"].tolist() == [env.game.read("POSITION_Y")]
            (monster,) = (label.value for label in state.labels if label.object_name == "Cacodemon")
            is_monster = state.labels_buffer == monster
            colours.add(colour := tuple(obs["labels"][:, is_monster][:, 0]))
            assert ((obs["labels"].transpose(1, 2, 0) == colour).all(2) == is_monster).all()
    assert len(colours) == 1


def test_shaping_pays_for_any_variable_and_leaves_the_true_objective():
    with make("doom_deadly_corridor") as env:
        plain = play(env, FORWARD)
        distance = env.game.read("POSITION_X")
    with make("doom_deadly_corridor", reward_shaping=["POSITION_X=0.5", "health=0,-2"]) as env:
        # It runs from x = 0 until it dies, and so loses all of its 100 health, the last of it on the last step.
        for change, extra in (({}, 0.5 * distance - 200), ({"HEALTH": 1}, 0.5 * distance - 100)):
            env.set_reward_shaping(change)
            shaped = play(env, FORWARD)
            assert sum(step[1] for step in shaped) - sum(step[1] for step in plain) == pytest.approx(extra)
            assert shaped[-1][4]["true_objective"] == plain[-1][4]["true_objective"]
        env.set_reward_shaping({"delta": {"ANGLE": 1}, "selected_weapon": {}})
        env.reset(seed=0)
        turned = sum(env.step((2, 0, 0, 0))[1] for _ in range(4))  # It turns right, from 0 degrees to under 360.
        assert turned == pytest.approx(env.game.read("ANGLE") - 360, abs=0.01)
        for scheme, message in (({"delta": {"HELTH": 1}}, "Did you mean HEALTH"), ({"HEALTH": [1]}, "Give a number")):
            with pytest.raises(UsageError, match=message):
                env.set_reward_shaping(scheme)


def test_a_running_engine_plays_each_skill_as_a_new_one_does():
    def rewards(env):
        return [step[1] for step in play(env, FORWARD)]

    expected = {}
    for skill in (1, 3, 5):
        with make("doom_deadly_corridor", doom_skill=skill) as env:
            expected[skill] = rewards(env)
    assert len(set(map(tuple, expected.values()))) == 3
    with make("doom_deadly_corridor") as env:
        for skill in (5, 1, 3, 5):
            env.set_doom_skill(skill)
            assert rewards(env) == expected[skill]
        env.game.set_doom_skill(3)
        assert rewards(env) == expected[3]


def test_maps_and_skills_are_drawn_from_their_lists():
    starts = {"map02": 640, "map03": 224}
    with make("doom_freedoom2", doom_map=["MAP02", "map03"], doom_skill=[1, 3], timelimit=0.001) as env:
        seen = set()
        for seed in range(16):
            (name,) = play(env, np.zeros(7), seed)[-1][4]["episode_extra_stats"]
            map_name, _, skill = name.split("_")
            assert env.game.read("POSITION_X") == starts[map_name]
            seen.add((map_name, skill))
        assert len(seen) == 4
        with pytest.raises(UsageError, match="has no map 'map77'"):
            env.set_doom_map("map77")


def test_a_curriculum_survives_a_resume_and_a_misspelling_and_evaluation_has_its_own_maps():
    def played(run, prefix):
        return {row["tag"].rpartition("/")[2] for row in sf_core.load_curves(run) if row["tag"].startswith(prefix)}

    def choose_and_stop(run):
        run.call_envs("set_doom_map", ["map02", "map03"])
        run.stop()

    flags = TINY | {"timelimit": 0.01, "eval_every_env_steps": 2048, "eval_doom_map": ["map04", "map05"]}
    sf_core.train("doom_freedoom2", callback=choose_and_stop, **flags | {"train_for_env_steps": 2048})
    with pytest.raises(UsageError, match="has no map 'mpa04'"):
        sf_core.train(callback=lambda run: run.call_envs("set_doom_map", "mpa04"), serial_mode=True)
    sf_core.train(serial_mode=True)
    trained = {name for name in played(RUN, "policy_stats/") if name.endswith("skill_3")}
    evaluated = {name for name in played(RUN, "eval/") if name.endswith("skill_3")}
    assert trained == {"avg_map02_skill_3", "avg_map03_skill_3"} and evaluated == {"map04_skill_3", "map05_skill_3"}
    assert curve("eval/reward")


@pytest.mark.parametrize(
    ("env", "flags", "replaced"),
    [
        ("doom_deadly_corridor", {}, ["action_parameterization"]),
        ("doom_defend_the_center_flat_actions", {}, ["action_parameterization"]),  # It has as many other buttons.
        ("doom_simpler_basic", {}, []),
        ("doom_basic", {"game_variables": "HEALTH"}, ["core", "critic_linear", "action_parameterization"]),
    ],
)
def test_a_warm_start_keeps_every_layer_that_fits(env, flags, replaced, capsys):
    first = sf_core.train("doom_basic", experiment="first", doom_skill=2, **TINY).run_dir
    frozen = {"learning_rate": 1e-30, "serial_mode": True, "train_for_env_steps": 1}
    sf_core.train(env, warm_start=first, **flags, **frozen)
    before = checkpoints(run=first)[-1]["model"]
    after = checkpoints()[-1]["model"]
    learned = [name for name in before if "weight" in name]
    same = [name for name in learned if torch.equal(before[name], after[name])]
    assert list(dict.fromkeys(name.partition(".")[0] for name in learned if name not in same)) == replaced
    assert ("begin anew" in (output := capsys.readouterr().out)) == ("the policy head" in output) == bool(replaced)
    assert json.loads((RUN / "config.json").read_text())["doom_skill"] == ([2] if env == "doom_basic" else None)


def test_the_maps_of_a_wad_and_of_an_archive_are_listed():
    for name, first, count in (("freedoom1.wad", "e1m1", 36), ("freedoom2.wad", "map01", 32)):
        maps = Maps(str(SHIPPED.parent / name))
        assert (maps.names[0], len(maps.names)) == (first, count) and not any(map(maps.lacks_a_start, maps.names))
    with zipfile.ZipFile("hall.pk3", "w") as archive:
        archive.write(SHIPPED / "basic.wad", "maps/HALL.wad")
    Path("hall.cfg").write_text(HALL.replace("my hall.wad", "hall.pk3"))
    with make("hall.cfg") as env:
        assert len(play(env, (0, 0))) == 10 and env.game.level.map == "hall"
