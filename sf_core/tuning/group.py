"""What a sweep and a search have in common: one folder, the flags and code that their runs share, and a back end."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sf_core.config.commands import BackendConfig, SlurmConfig
from sf_core.config.flags import build_section, check_known_flags, flags_of, without_unused
from sf_core.config.sample_factory import without_unused_flags
from sf_core.config.sections import LocationConfig, RunConfig
from sf_core.envs.registry import installed_options
from sf_core.errors import RunError, UsageError, require_extra
from sf_core.files import locked
from sf_core.processes.spawning import fork_server
from sf_core.settings.algorithms import training_flags
from sf_core.settings.loading import Settings, load_settings
from sf_core.stopping import Interrupted, StopSignals
from sf_core.storage.folder import RunFolder
from sf_core.tuning.backends import Backend, LocalBackend, visible_gpus
from sf_core.tuning.trial import Trial, packed


class RunGroup:
    """The runs of one `command`, "sweep" or "search", whose own flags are those of `sections`."""

    def __init__(
        self, command: str, sections: Sequence[type], typed: Mapping[str, Any], code: Mapping[str, Any]
    ) -> None:
        self._command = command
        self._code = code
        self._backend = build_section(BackendConfig, typed)
        self._slurm = build_section(SlurmConfig, typed)
        self.script = self._backend.train_script
        unused = {"progress_bar": f"a {command} prints a line for each run"}
        if self._backend.backend == "slurm":
            require_extra("slurm", "submitit", "--backend=slurm")
        else:
            unused |= dict.fromkeys(flags_of(SlurmConfig), "--backend is local")
        if self.script and any(map(callable, code.values())):
            raise UsageError("--train_script brings its own code. Leave out one or the other.")

        self.flags = training_flags(*installed_options())
        of_the_command = {"quiet", *flags_of(*sections)}
        given = {name: value for name, value in without_unused(typed, unused).items() if name not in of_the_command}
        given = without_unused_flags(given, self.flags)
        check_known_flags(given, self.flags)
        self.shared = {name: self.flags[name].parse(value) for name, value in given.items()}
        if build_section(RunConfig, self.shared).restart_behavior != "resume":
            raise UsageError(
                f"A {command} always resumes its runs. Leave out --restart_behavior, and use a new --experiment."
            )
        self._location = build_section(LocationConfig, {"experiment": command} | self.shared)
        self.folder = RunFolder.at(self._location).path
        if RunFolder(self.folder).is_run:
            raise UsageError(
                f"{self.folder} is a run, and a {command} needs a folder of its own. Choose another --experiment."
            )
        self._packed = b"" if self.script else packed(code)

    def trial(self, name: str, varied: Mapping[str, Any]) -> Trial:
        """Make the run in the subfolder `name`, with its `varied` flags over the shared ones."""
        place = {"train_dir": str(Path(self._location.train_dir).expanduser().absolute())}
        place["experiment"] = f"{self._location.experiment.rstrip('/')}/{name}"
        return Trial(name, self.as_json(self.shared | dict(varied) | place), self.script, self._packed)

    def as_json(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return flags as JSON holds them, less any None that a command line would read as text."""
        given = {
            name: value for name, value in values.items() if value is not None or self.flags[name].type != str | None
        }
        return json.loads(json.dumps(given))

    def settings_of(self, trial: Trial) -> Settings | None:
        """Check a run's flags and env, and return its settings. A script may bring its own, so it gets None."""
        if self.script:
            return None
        settings = load_settings(trial.flags)
        settings.env_factory(self._code.get("env"))
        return settings

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.folder / ".sweep.lock", self._command)

    @contextlib.contextmanager
    def backend(
        self, runs: int, slurm_lanes: int, examples: Iterable[Trial], signals: StopSignals
    ) -> Iterator[Backend]:
        """Open the back end for up to `runs` like `examples` at a time. Any that run on at the end save and stop."""
        most = self._backend.max_parallel
        with contextlib.ExitStack() as stack:
            if self._backend.backend == "local":
                stack.enter_context(contextlib.nullcontext() if self.script else fork_server())
                backend: Backend = LocalBackend(most, runs, self._gpus_for(examples, signals))
            else:
                from sf_core.tuning.slurm import SlurmBackend

                backend = SlurmBackend(most or slurm_lanes, self._slurm, self.folder)
            yield stack.enter_context(contextlib.closing(backend))

    def _gpus_for(self, examples: Iterable[Trial], signals: StopSignals) -> list[str]:
        """Return the GPUs to share out, or none if the runs would stay on the CPU anyway."""
        gpus = [] if self.shared.get("device") == "cpu" else visible_gpus()
        if not gpus or self.script:
            return gpus
        from sf_core.launch.preparation import would_use_gpu
        from sf_core.models.custom import CustomParts
        from sf_core.training.job import UserCode

        def valid_runs() -> Iterator[Settings]:
            for trial in examples:
                with contextlib.suppress(UsageError):
                    yield load_settings(trial.flags)

        # A run reports its own faults.
        with contextlib.suppress(UsageError, RunError, Interrupted):
            code = UserCode(self._code.get("env"), custom=CustomParts.among(self._code))
            return gpus if would_use_gpu(valid_runs(), code, signals) else []
        return gpus
