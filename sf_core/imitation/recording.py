"""The `collect` command: playing a policy into a Minari data set."""

import logging
from pathlib import Path

from sf_core.config.playback import CollectConfig
from sf_core.envs.demonstrations import Recording
from sf_core.envs.registry import Env
from sf_core.errors import UsageError
from sf_core.experiment.settings import Settings
from sf_core.imitation.batches import recording_of_batches
from sf_core.imitation.minari_data import check_destination, check_spaces, write_minari
from sf_core.models.custom import CustomParts
from sf_core.playback.collection import Transitions, open_collection

log = logging.getLogger(__name__)


def record_data_set(settings: Settings, wanted: CollectConfig, env: Env, custom: CustomParts) -> list[Transitions]:
    """Play, write the data set, and return the batches that it was made of."""
    if not (wanted.save_to and wanted.steps):
        raise UsageError("A data set needs a place and a size. Give both --save_to=FOLDER and --steps=N.")
    check_destination(path := Path(wanted.save_to).expanduser().absolute())
    spec, playing = open_collection(settings, wanted, env, custom)
    check_spaces(spec.observation_space, spec.action_space)
    batches = list(playing)
    episodes = list(recording_of_batches(batches).episodes)
    write_minari(path, Recording(episodes, (spec.observation_space, spec.action_space)), settings.config.run.env)
    log.info(f"Saved {sum(len(each.rewards) for each in episodes):,} steps in {len(episodes):,} episodes as {path}")
    return batches
