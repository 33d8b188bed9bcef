"""The steps of the Hugging Face Deep RL course's Doom lesson, on Sample Factory's names, in one process.

python -m sf_examples.course_lesson USER/REPOSITORY [training flags]
"""

import functools
import sys
from typing import Any

import torch

import sf_compat
import sf_core

ENV = "doom_health_gathering_supreme"
EPISODES = 10


def register_doom() -> None:
    """Register every Doom scenario and the Doom encoder."""
    for spec in sf_compat.DOOM_ENVS:
        sf_compat.register_env(spec.name, functools.partial(sf_compat.make_doom_env_from_spec, spec))
    sf_compat.global_model_factory().register_encoder_factory(sf_compat.make_vizdoom_encoder)


def configure(*flags: str, evaluation: bool = False) -> Any:
    """Parse flags into a `cfg`, with Doom's own flags and defaults."""
    argv = [f"--env={ENV}", *flags]
    parser, _ = sf_compat.parse_sf_args(argv=argv, evaluation=evaluation)
    sf_compat.add_doom_env_args(parser)
    sf_compat.doom_override_defaults(parser)
    return sf_compat.parse_full_cfg(parser, argv)


def main(repository: str, *training: str) -> None:
    """Train an agent, record it, publish it to `repository`, then download it and play it again."""
    register_doom()
    budget = ["--num_workers=8", "--num_envs_per_worker=4", "--train_for_env_steps=4000000"]
    if sf_compat.run_rl(configure(*budget, *training)):
        sys.exit(1)

    watching = ["--num_workers=1", "--save_video", "--no_render", f"--max_num_episodes={EPISODES}"]
    sf_compat.enjoy(configure(*watching, evaluation=True))
    publishing = ["--max_num_frames=100000", "--push_to_hub", f"--hf_repository={repository}"]
    sf_compat.enjoy(configure(*watching, *publishing, evaluation=True))

    trust = ["--trust_author"] * (torch.__version__ < "2.10")  # the author is you
    if sf_core.main(["pull", "-r", repository, "-d", "./train_dir", *trust]):
        sys.exit(1)
    downloaded = [f"--experiment={repository.rpartition('/')[2]}", "--train_dir=train_dir"]
    print("The downloaded agent scores", sf_compat.enjoy(configure(*watching, *downloaded, evaluation=True))[1])


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
