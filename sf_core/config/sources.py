"""The flags that stand for other flags: a config file, and a run's path."""

from dataclasses import dataclass

from sf_core.config.flags import flag


@dataclass(frozen=True)
class SourcesConfig:
    """Config file and run path"""

    config: str = flag("", "TOML file that gives any flags by their names. A flag that is typed wins over it.")
    experiment_dir: str = flag("", "The run's folder, in place of --train_dir and --experiment.", short="-d")
