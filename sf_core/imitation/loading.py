"""Demonstrations from either of their sources."""

import logging
from collections.abc import Sequence

from sf_core.config.sections import ModelConfig
from sf_core.envs.demonstrations import Demonstration, Recording, demonstrations_for
from sf_core.envs.keys import ObservationKeys
from sf_core.envs.spec import EnvSpec
from sf_core.imitation.minari_data import read_minari

log = logging.getLogger(__name__)


def load_demonstrations(source: Recording | str, spec: EnvSpec, model: ModelConfig) -> Sequence[Demonstration]:
    """Convert a recording, or the Minari data set of this name, for an env. An empty name gives none."""
    if not source:
        return ()
    recording = read_minari(source) if isinstance(source, str) else source
    episodes = demonstrations_for(spec.kinds[0], ObservationKeys.of(model), recording)
    log.info(f"Demonstrations: {sum(map(len, episodes)):,} steps in {len(episodes):,} episodes")
    return episodes
