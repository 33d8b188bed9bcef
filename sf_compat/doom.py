"""Sample Factory's names for setting up Doom in a script."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from torch import Tensor

from sf_compat.arguments import Parser, added_by_script
from sf_compat.models import Encoder, create_mlp, make_img_encoder, nonlinearity
from sf_compat.names import convert_space
from sf_core import UsageError
from sf_core.config.flags import build_section, flags_of
from sf_core.config.sample_factory import FLAG_NAMES
from sf_core.errors import did_you_mean
from sf_envs.doom.controls import Control, Controls
from sf_envs.doom.scenarios import FRAMES_PER_MINUTE, SCENARIOS, Scenario
from sf_envs.doom.settings import MEASUREMENT_LAYERS, SAMPLE_FACTORY, DoomOptions

# Sample Factory lacks these Doom flags, so a script that declares one of them means something of its own by it.
OURS_ALONE = flags_of(DoomOptions).keys() - set(FLAG_NAMES)


@dataclass
class DoomSpec:
    """A Doom scenario, with Sample Factory's arguments.

    Attributes:
        name: The env's name.
        env_spec_file: The path of a .cfg file. A bare name, such as "basic.cfg", may be that of a built-in scenario.
        action_space: A Discrete or a Tuple of them. Each Discrete(n) takes the file's next n - 1 buttons.
        reward_scaling: It multiplies the rewards.
        default_timeout: The frames that an episode lasts at most, if it is positive.
        num_agents, num_bots, respawn_delay, timelimit: The players of a match, its seconds to respawn, and its minutes.
        extra_wrappers: Pairs of a wrapper's class and its keywords.
    """

    name: str
    env_spec_file: str
    action_space: Any
    reward_scaling: float = 1.0
    default_timeout: int = -1
    num_agents: int = 1
    num_bots: int = 0
    respawn_delay: int = 0
    timelimit: float = 4.0
    extra_wrappers: Sequence[tuple[Any, dict[str, Any]]] | None = None


DOOM_ENVS = [
    DoomSpec(
        name,
        f"{name.removeprefix('doom_')}.cfg",
        Controls(scenario.controls).space,
        reward_scaling=scenario.reward_scale,
        num_agents=scenario.agents,
        num_bots=scenario.bots or 0,
        respawn_delay=scenario.respawn_seconds,
    )
    for name, scenario in SCENARIOS.items()
]


def doom_env_by_name(name: str) -> DoomSpec:
    """Return the spec in `DOOM_ENVS` that has this name."""
    specs = {spec.name: spec for spec in DOOM_ENVS}
    if name not in specs:
        raise UsageError(f"No Doom env is called {name!r}. {did_you_mean(name, specs, 'DOOM_ENVS lists them.')}")
    return specs[name]


def doom_action_space_basic() -> spaces.Tuple:
    """Return the space for two pairs of buttons, such as turning and walking."""
    return spaces.Tuple(map(spaces.Discrete, (3, 3)))


def doom_action_space_extended() -> spaces.Tuple:
    """Return the space for three pairs of buttons and one more, such as turning, walking, strafing and shooting."""
    return spaces.Tuple(map(spaces.Discrete, (3, 3, 3, 2)))


def add_doom_env_args(parser: Parser) -> None:
    """Add Doom's own flags, such as --res_w and --num_bots, to the parser."""
    left_out = {"env_frameskip", *OURS_ALONE & added_by_script(parser)}
    parser.add_flags({name: flag for name, flag in flags_of(DoomOptions).items() if name not in left_out})


def doom_override_defaults(parser: Parser) -> None:
    """Set the parser's defaults to those that Sample Factory uses for Doom."""
    parser.set_defaults(**{name: SAMPLE_FACTORY[name] for name in SAMPLE_FACTORY.keys() - {"measurement_mlp_layers"}})


def make_doom_env_from_spec(
    spec: DoomSpec, env_name: str, cfg: Any, env_config: Any, render_mode: str | None = None
) -> gym.Env:
    """Make a Doom env. With `spec` bound, this has the signature that `register_env` takes."""
    from sf_envs.doom.making import make_env  # A script for another env should not pay for the engine.

    left_out = OURS_ALONE & getattr(cfg, "added_by_script", set())
    options = build_section(DoomOptions, {name: value for name, value in vars(cfg).items() if name not in left_out})
    env: gym.Env = make_env(_scenario_of(spec, options), options, render_mode and "rgb_array_list")
    for wrapper, keywords in spec.extra_wrappers or ():
        env = wrapper(env, **keywords)
    return env


def _scenario_of(spec: DoomSpec, options: DoomOptions) -> Scenario:
    from sf_envs.doom.making import scenario_named
    from sf_envs.doom.scenario_files import buttons_in

    built_in = f"doom_{str(spec.env_spec_file).removesuffix('.cfg')}"
    if built_in in SCENARIOS:
        scenario = scenario_named(built_in, options)
        if (controls := Controls(scenario.controls)).space != convert_space(spec.action_space):
            scenario = replace(scenario, controls=_controls_of(spec, controls.buttons))
    else:
        # Sample Factory's agents see the screen alone, whatever the file enables.
        scenario = replace(scenario_named(str(spec.env_spec_file), options), senses=(), variables=())
        scenario = replace(scenario, controls=_controls_of(spec, buttons_in(Path(spec.env_spec_file).expanduser())))
    limits = [scenario.timeout, spec.default_timeout]
    if scenario.is_match or spec.num_agents > 1 or spec.num_bots:
        limits = [round(spec.timelimit * FRAMES_PER_MINUTE), spec.default_timeout]
        scenario = replace(scenario, agents=spec.num_agents, bots=spec.num_bots, respawn_seconds=spec.respawn_delay)
    timeout = min((frames for frames in limits if frames > 0), default=0)
    return replace(scenario, reward_scale=spec.reward_scaling, timeout=timeout)


def _controls_of(spec: DoomSpec, buttons: Sequence[str]) -> tuple[Control, ...]:
    """Share out the buttons, in their order, among the parts of the spec's action space."""
    space = convert_space(spec.action_space)
    parts = space.spaces if isinstance(space, spaces.Tuple) else [space]
    counts = [int(part.n) - 1 for part in parts if isinstance(part, spaces.Discrete)]
    used = buttons[: sum(counts)]
    if len(counts) < len(parts) or len(used) < sum(counts) or any(name.endswith("_DELTA") for name in used):
        raise UsageError(
            f"The action space of {spec.name}, {space}, does not fit its buttons: {' '.join(buttons)}. Each part must "
            "be a Discrete(n), which takes the next n - 1 buttons. For a delta button, train with --env=FILE.cfg."
        )
    remaining = iter(used)
    return tuple(tuple(itertools.islice(remaining, count)) for count in counts)


class _DoomEncoder(Encoder):
    """Encodes the screen with a convnet and any measurements with an MLP, and concatenates the two."""

    def __init__(self, cfg: Any, obs_space: Any) -> None:
        super().__init__(cfg)
        self.basic_encoder = make_img_encoder(cfg, obs_space["obs"])
        self.measurements_head = None
        self._out_size = self.basic_encoder.get_out_size()
        if "measurements" in obs_space.spaces:
            self.measurements_head = create_mlp(
                MEASUREMENT_LAYERS, obs_space["measurements"].shape[0], nonlinearity(cfg)
            )
            self._out_size += MEASUREMENT_LAYERS[-1]

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        seen = self.basic_encoder(obs["obs"])
        return torch.cat([seen, self.measurements_head(obs["measurements"])], 1) if self.measurements_head else seen

    def get_out_size(self) -> int:
        return self._out_size


def make_vizdoom_encoder(cfg: Any, obs_space: spaces.Dict) -> Encoder:
    """Make the Doom encoder. Registering this function selects our built-in equivalent, which is faster."""
    return _DoomEncoder(cfg, obs_space)
