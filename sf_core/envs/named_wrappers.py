"""Wrappers that are given by name, as --env_wrappers has them."""

import ast
import importlib
import itertools
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from sf_core.envs.wrappers import adapted, chain_of
from sf_core.errors import UsageError, did_you_mean

_FORM = re.compile(r"\s*(?:(?P<module>\w+(?:\.\w+)*)[:.])?(?P<name>\w+)\s*(?P<call>\(.*\))?\s*", re.DOTALL)


@dataclass(frozen=True)
class NamedWrapper:
    """A wrapper's name and arguments. Parsing one imports and runs nothing."""

    text: str
    module: str  # empty for one of Gymnasium's
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "NamedWrapper":
        """Read `Name`, `module:Name` or `module.Name`, which may be followed by literal arguments in brackets."""
        try:
            match: Any = _FORM.fullmatch(text)
            call: Any = ast.parse(f"wrapper{match['call'] or '()'}", mode="eval").body
            if not isinstance(call.func, ast.Name) or not all(each.arg for each in call.keywords):
                raise ValueError(text)
            arguments = tuple(map(ast.literal_eval, call.args))
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        except (AttributeError, SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
            raise UsageError(
                f"--env_wrappers has {text!r:.100}. Write each as Name or module:Name, with any arguments in brackets "
                "as numbers, quoted text or lists: 'FrameStackObservation(stack_size=4)'."
            ) from None
        module = "" if match["module"] in (None, "gymnasium.wrappers") else match["module"]
        return cls(text, module, match["name"], arguments, keywords)

    def find(self, in_module: Any = None) -> Callable[..., Any]:
        """Look the wrapper up in its imported module, or else among Gymnasium's."""
        names = dir(in_module) if in_module else [name for name in gym.wrappers.__all__ if name[0].isupper()]
        if self.name not in names:
            otherwise = "Name one of gymnasium.wrappers, or one of your own as module:Name."
            raise UsageError(f"Unknown wrapper {self.name!r}. {did_you_mean(self.name, names, otherwise)}")
        try:
            return getattr(in_module or gym.wrappers, self.name)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            raise UsageError(f"The wrapper {self.name} needs a package that is missing: {error}") from None


def make_wrapped(
    make_env: Callable[[], Any],
    wrappers: Sequence[tuple[NamedWrapper, Callable[..., Any]]],
    normalizing_flags: Collection[str] | None,
) -> Any:
    """Make an env, wrap it with the first wrapper innermost, and pass it through `adapted`."""
    env = _resetting_itself(make_env())
    if any(apply is gym.wrappers.TimeLimit for _, apply in wrappers):
        env = _without_time_limit(env)
    own = env if any(wrapper.module for wrapper, _ in wrappers) else None  # such a wrapper may change the rewards
    for wrapper, apply in wrappers:
        try:
            if not (wrapper.module or isinstance(env, gym.Env)):
                raise TypeError("it wraps a single Gymnasium env")
            env = apply(env, *wrapper.arguments, **wrapper.keywords)
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:  # how wrappers refuse
            getattr(env, "close", lambda: None)()
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise UsageError(
                f"The wrapper {wrapper.text} does not fit this env: {cause}. Change --env_wrappers."
            ) from None
    try:
        return adapted(env, normalizing_flags, own)
    except UsageError:
        env.close()
        raise


def _resetting_itself(env: Any) -> Any:
    """Put an env of ManiSkill's, which is a batch that never resets a copy, in that library's wrapper that does."""
    library = sys.modules.get("mani_skill.envs.sapien_env")
    if not (library and isinstance(env, gym.Env) and isinstance(env.unwrapped, library.BaseEnv)):
        return env
    wrappers = importlib.import_module("mani_skill.vector.wrappers.gymnasium")
    is_single = any(type(layer).__name__ == "CPUGymWrapper" for layer in chain_of(env))
    return env if is_single else wrappers.ManiSkillVectorEnv(env)


def _without_time_limit(env: Any) -> Any:
    """Remove an env's own TimeLimit, which would cut a longer one short."""
    chain = [layer for layer in chain_of(env) if type(layer) is not gym.wrappers.TimeLimit]
    for outer, inner in itertools.pairwise(chain):
        outer.env = inner
    return chain[0]
