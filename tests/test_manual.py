"""The manual's samples are run as they are written, but for a tiny budget."""

import functools
import importlib.util
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from running import TRUST, as_arguments, run_program
from stand_in_hub import Repository

import sf_core

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```(sh|python|toml|ini)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TINY = {"train_for_env_steps": 1, "batch_size": 32, "num_batches_per_epoch": 1, "rollout": 8, "num_epochs": 1}
TINY |= {"num_workers": 1, "num_envs_per_worker": 2, "serial_mode": True, "learner_threads": 1}
SHORT = {"train": [f"--{name}={value}" for name, value in TINY.items()], "eval": ["--max_num_episodes=1"]}
SHORT |= {"sweep": [*SHORT["train"], "--backend=local", "--train_for_env_steps=256"]}  # its report needs an episode
ONE_TRIAL = {"trials": 1, "finalists": 1, "num_seeds": 1, "eval_episodes": 1}
SHORT |= {
    "search": [*SHORT["train"], *as_arguments(ONE_TRIAL)],
    "collect": ["--steps=1"],
    "clone": ["--clone_epochs=1"],
    "enjoy": ["--max_num_episodes=1", "--max_num_frames=16"],
}
# What a page takes for granted.
GIVEN = {"watching": "sample-forge train --env=doom_basic --preset=fast"}


@pytest.fixture
def tiny_training(monkeypatch):
    train, search = sf_core.train, sf_core.search
    # A curve of rewards needs an episode, and an untrained agent may balance the pole through one tiny batch.
    longer = {("CartPole-v1",): {"train_for_env_steps": 1024}}
    monkeypatch.setattr(sf_core, "search", lambda *env, **flags: search(*env, **flags | TINY | ONE_TRIAL))
    monkeypatch.setattr(sf_core, "train", lambda *env, **flags: train(*env, **flags | TINY | longer.get(env, {})))


def as_module(words):
    """Ranks and the set-up have tests of their own, so only the command that they start is run."""
    match words:
        case ["sample-forge", *rest]:
            return ["sf_core", *rest]
        case ["python", "quickstart.py", command, *rest] if command != "test":
            return [*runpy.run_path(str(ROOT / "quickstart.py"))["COMMANDS"][command][1:], *rest]
        case ["python" | "torchrun", *rest] if "-m" in rest:
            return rest[rest.index("-m") + 1 :]
    assert words[0] in ("pip", "export", "source") or words[-1] == "test", f"Nothing runs {words}"
    return None


def run_line(line, monkeypatch):
    words = shlex.split(line.replace("USER/NAME", "tester/agent"), comments=True)
    if not words or not (command := as_module(words)):
        return
    module, *arguments = command
    verb = arguments[0] if module == "sf_core" else module.rpartition(".")[2].partition("_")[0]
    arguments += SHORT.get(verb, [])
    if "--algo=SAC" in arguments:
        arguments = [each for each in arguments if not each.startswith(("--num_batches_per_epoch", "--num_epochs"))]
    if "--train_dir=old_runs" in arguments and verb == "train":  # a little beyond that run's frames
        arguments += ["--train_for_env_steps=2305"]
    if verb in ("pull", "enjoy") and "USER/NAME" in line:
        arguments += TRUST
    if "--num_seeds=5" in arguments:
        arguments += ["--num_seeds=2"]
    if "--with_pbt" in arguments:
        arguments += ["--num_envs_per_worker=1", "--timelimit=0.05"]
    if "--envpool" in arguments:
        arguments += ["--num_envs_per_worker=1", "--env_agents=2", "--envpool_num_threads=1"]
    if "--push_to_hub" in arguments:  # the card needs a whole episode
        arguments += ["--max_num_frames=10000", "--video_frames=10"]
    if any(
        word in line for word in ("USER/NAME", "--push_to_hub", "--with_wandb")
    ):  # clients that read the environment
        status, output = run_program(module, *arguments)
        assert status == 0, output
        return
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module(module, run_name="__main__")
    assert ending.value.code == 0, line


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if BLOCK.search(path.read_text())])
def test_the_samples_run(page, tiny_training, hub, offline_wandb, stand_in_wads, monkeypatch):
    if "[minari]" in PAGES[page].read_text():
        pytest.importorskip("minari")
    released = ROOT / "tests" / "released_runs" / "format_1"
    files = {str(path.relative_to(released)): path.read_bytes() for path in released.rglob("*") if path.is_file()}
    hub.repositories["tester/agent"] = Repository(files=files)
    shutil.copytree(ROOT / "tests" / "sample_factory_runs" / "mujoco_reacher", "old_runs/my_run")
    blocks = [("sh", GIVEN.get(page, "")), *BLOCK.findall(PAGES[page].read_text())]
    for language, text in blocks:
        if file := re.match(r"# (\w+\.(?:py|toml|cfg))\n", text):
            Path(file[1]).write_text(text)
        if language == "python":
            exec(text, {})
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            run_line(line, monkeypatch)


def test_the_notebook_ends_in_a_video(tiny_training):
    cells = json.loads((ROOT / "docs" / "doom_lesson.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    exec("\n".join(source for source in sources if "%pip" not in source), {})
    assert b"avc1" in Path("train_dir/maze/replay.mp4").read_bytes()


def test_the_flag_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs" / "make_flags.py"))["page"]() == PAGES["flags"].read_text()


@functools.cache
def anchors_of(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    for page in (*PAGES.values(), ROOT / "benchmarks" / "README.md"):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {name}#{anchor}"


def test_every_script_of_sample_factorys_that_is_promised_exists():
    rows = re.findall(r"^\| `(sf_examples[\w.]*)` \| (.*) \|$", PAGES["migration"].read_text(), re.MULTILINE)
    modules = [f"{package}.{name}" for package, names in rows for name in re.findall(r"`(\w+)`", names)]
    assert len(modules) == 14 and all(map(importlib.util.find_spec, modules))


def test_every_source_file_that_the_architecture_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|c))`", PAGES["architecture"].read_text())
    assert len(paths) > 30
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "sf_core" / path).exists())] == []
