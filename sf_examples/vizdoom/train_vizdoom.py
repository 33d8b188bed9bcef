"""The same as `sample-forge train`. Scripts for Sample Factory also import its functions."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import sf_core

# The functions import sf_compat themselves, because the command must start without PyTorch.


def register_vizdoom_envs() -> None:
    """Register every built-in Doom scenario with `sf_compat`."""
    import sf_compat

    for spec in sf_compat.DOOM_ENVS:
        sf_compat.register_env(spec.name, functools.partial(sf_compat.make_doom_env_from_spec, spec))


def register_vizdoom_models() -> None:
    """Register the Doom encoder with `sf_compat`."""
    import sf_compat

    sf_compat.global_model_factory().register_encoder_factory(sf_compat.make_vizdoom_encoder)


def register_vizdoom_components() -> None:
    """Register the scenarios and the encoder."""
    register_vizdoom_envs()
    register_vizdoom_models()


def parse_vizdoom_cfg(argv: Sequence[str] | None = None, evaluation: bool = False) -> Any:
    """Parse flags into a `cfg`, with Doom's own flags and Sample Factory's defaults for it."""
    import sf_compat

    parser, _ = sf_compat.parse_sf_args(argv=argv, evaluation=evaluation)
    sf_compat.add_doom_env_args(parser)
    sf_compat.doom_override_defaults(parser)
    return sf_compat.parse_full_cfg(parser, argv)


if __name__ == "__main__":
    sys.exit(sf_core.main(["train", *sys.argv[1:]]))
