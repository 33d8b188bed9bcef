"""What a release offered stays: its names, arguments and flags, and its run folders."""

import ast
import dataclasses
import enum
import inspect
import json
import pkgutil
import re
import shutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from running import RUN, average_reward, checkpoints, curve, run_command

import sf_compat
import sf_core
import sf_examples
from sf_core.cli import COMMANDS
from sf_core.envs.registry import installed_families

HERE = Path(__file__).parent
MADE_BY_US = {"Policy", "TrainingRun", "TrainResult", "Transitions", "Samples", "EnvContext", "Score", "SearchResult"}
MADE_BY_US |= {"CloneResult"}


def arguments_of(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        kind = f"at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        if each.name != "self":
            yield f"{name}({each.name}) {kind}{', optional' * (each.default is not each.empty)}"


def members_of(name, value):
    yield name
    if inspect.isfunction(value):
        yield from arguments_of(name, value)
    elif inspect.isclass(value) and value.__module__.startswith("sf_") and not issubclass(value, Exception):
        if not (value.__name__ in MADE_BY_US or issubclass(value, enum.Enum)) and "__init__" in vars(value):
            yield from arguments_of(name, value.__init__)
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else None
        if fields is None:  # the methods of a dataclass are ours to call
            source = inspect.getsource(value)
            targets = re.findall(r"^ +((?:self\.\w+, )*self\.\w+)(?::.*)? = ", source, re.MULTILINE)
            fields = [*vars(value), *re.findall(r"self\.(\w+)", " ".join(targets))]
        for field in (field for field in fields if not field.startswith("_")):
            member = vars(value).get(field)
            yield from members_of(f"{name}.{field}", member if inspect.isfunction(member) else None)


def surface(capsys):
    for package in (sf_core, sf_compat):
        for name in package.__all__:
            yield from members_of(f"{package.__name__}.{name}", getattr(package, name))
    yield from (
        f"python -m {each.name}"
        for each in pkgutil.walk_packages(sf_examples.__path__, "sf_examples.")
        if not each.ispkg
    )
    for family in installed_families():
        yield from (f"--env={name}" for name in family.names)
        yield from (f"--preset={name} for {family.options.__doc__}" for name in family.preset_names)
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            sf_core.main([command, "--help-all"])
        for usage in re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE):
            names = re.findall(r"(?<![\w-])--?[\w-]+", usage)
            choices = re.search(r"(?<= )\w+(\|\w+)+", usage)
            yield from (f"{command} {name}" for name in names)
            yield from (f"{command} {names[-1]}={choice}" for choice in (choices[0].split("|") if choices else ()))


def test_no_public_name_argument_or_flag_disappears(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    promised, offered = set((HERE / "public_surface.txt").read_text().splitlines()), set(surface(capsys))
    assert not promised - offered, "These were promised. Bring them back."
    assert not offered - promised, "These will be promised. If that is meant, add them to public_surface.txt."


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in HERE.parent.glob("docs/*.md"))
    lines = (HERE / "public_surface.txt").read_text().splitlines()
    names = {re.findall(r"\w+", line.split(" ")[0])[-1] for line in lines if line.startswith("sf_core.")}
    code = " ".join(re.findall(r"`([^`\n]+)`", manual))
    assert not {*names, *sf_compat.__all__} - set(re.findall(r"\w+", code))


@pytest.mark.parametrize("stored", sorted((HERE / "released_runs").iterdir()), ids=lambda path: path.name)
def test_a_released_run_plays_and_resumes_whole(stored, capsys):
    """Never change these folders. A new format gets one of its own."""
    shutil.copytree(stored, RUN)
    expected = json.loads((RUN / "expected.json").read_text())
    for index, (actions, values) in enumerate(zip(expected["actions"], expected["values"], strict=True)):
        policy, state = sf_core.load_policy(RUN, policy_index=index), None
        for obs, action, value in zip(expected["observations"], actions, values, strict=True):
            assert policy.value(obs, state) == pytest.approx(value, abs=1e-3)
            chosen, state = policy.act(obs, state, deterministic=True)
            assert chosen == action
    for kind in ("latest", "best"):
        assert run_command("enjoy", load_checkpoint_kind=kind, eval_deterministic=True, max_num_episodes=3, seed=0) == 0
        assert average_reward(capsys.readouterr().out) > 100  # random play scores 22

    before, points = [checkpoints(policy=index)[-1] for index in (0, 1)], curve("reward/reward")
    budget = max(each["env_steps"] for each in before) + 1
    assert run_command("train", train_for_env_steps=budget, serial_mode=True) == 0
    assert curve("reward/reward")[: len(points)] == points != []
    for index, old in enumerate(before):
        new = checkpoints(policy=index)[-1]
        assert new["env_steps"] >= budget and new["tuning"] == old["tuning"] and new["best_performance"] > 100
        assert (
            new["optimizer"]["state"][0]["step"] - old["optimizer"]["state"][0]["step"]
            == new["train_step"] - old["train_step"]
            > 0
        )
        assert torch.equal(
            new["model"]["returns_normalizer.count"] - new["env_steps"],
            old["model"]["returns_normalizer.count"] - old["env_steps"],
        )


def test_the_base_install_holds_only_what_the_source_imports():
    declared = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    imported = set()
    for path in HERE.parent.glob("sf_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).partition(".")[0])
    providers = metadata.packages_distributions()
    used = {
        name.replace("_", "-") for module in imported - sys.stdlib_module_names for name in providers.get(module, ())
    }
    assert {line.partition(">=")[0].replace("_", "-") for line in declared} <= used
