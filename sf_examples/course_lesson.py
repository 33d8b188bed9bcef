"""The steps of the Hugging Face Deep RL course's Doom lesson, on Sample Factory's names, in one process.

python -m sf_examples.course_lesson USER/REPOSITORY [training flags]
"""

import sys
from typing import Any

import torch

import sf_compat
import sf_core
from sf_examples.vizdoom.train_vizdoom import parse_vizdoom_cfg, register_vizdoom_components

ENV = "doom_health_gathering_supreme"
EPISODES = 10


def configure(*flags: str, evaluation: bool = False) -> Any:
    """Parse flags into a `cfg` for the lesson's env."""
    return parse_vizdoom_cfg([f"--env={ENV}", *flags], evaluation)


def main(repository: str, *training: str) -> None:
    """Train an agent, record it, publish it to `repository`, then download it and play it again."""
    register_vizdoom_components()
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
