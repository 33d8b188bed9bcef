"""The `export` command: a run's policy as an ONNX file."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sf_core.atomic import writing
from sf_core.config.playback import ExportConfig
from sf_core.envs.registry import Env
from sf_core.envs.spec import EnvSpec
from sf_core.errors import RunError, UsageError
from sf_core.experiment.agent import agent_for_env, agent_for_spec, chosen_agent
from sf_core.experiment.checkpoint_file import open_checkpoint
from sf_core.experiment.settings import Settings, require_trust
from sf_core.extras import require_extra
from sf_core.models.custom import CustomParts
from sf_core.playback.exported_policy import ExportedPolicy

log = logging.getLogger(__name__)


def run_export(settings: Settings, wanted: ExportConfig, env: Env, custom: CustomParts) -> None:
    """Write the policy as ONNX, and log its inputs and outputs. An env is built only if the spaces are not stored."""
    require_extra("onnx", "onnxscript", "export")
    path = Path(wanted.output).expanduser() if wanted.output else settings.folder.path / "policy.onnx"
    if path.suffix != ".onnx":
        raise UsageError(f"--output must end in .onnx, so that no other kind of file is written over, not {path}.")
    checkpoint = open_checkpoint(chosen_agent(settings.config.location))
    if "spaces" in checkpoint:
        stored = EnvSpec.from_plain(checkpoint["spaces"])
        spec = stored.for_model(settings.config.model)
        model = agent_for_spec(settings, checkpoint, spec, custom)
    else:
        require_trust(settings)
        model, spec, _ = agent_for_env(settings, checkpoint, env, custom)

    spec = spec.without_keys(settings.config.model.critic_obs_keys)
    deterministic = settings.config.evaluation.eval_deterministic
    from sf_core.playback.opsets import OLDEST_TRACED, lower_opset  # it needs the extra

    exported = _trace(ExportedPolicy(model, spec, deterministic).eval(), max(wanted.opset, OLDEST_TRACED))
    proto = exported.model_proto
    if wanted.opset < OLDEST_TRACED:
        lower_opset(proto, wanted.opset)
    with writing(path, "Choose another --output.") as temporary:
        temporary.write_bytes(_serialized(proto, wanted.opset))
    log.info("Saved %s. It %s.", path, "takes the most likely action" if deterministic else "samples its actions")
    for role, values in (("Input", exported.model.graph.inputs), ("Output", exported.model.graph.outputs)):
        for value in values:
            log.info("  %s %s: %s %s", role, value.name, value.dtype.numpy(), value.shape)


def _serialized(model: Any, opset: int) -> bytes:
    from onnx.helper import find_min_ir_version_for

    if any(each.version != opset for each in model.opset_import if not each.domain):
        raise UsageError(f"This model cannot be written in opset {opset}. Choose another --opset.")
    # The exporter claims its own newest file format, which older runtimes refuse whatever the file holds.
    model.ir_version = find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model.SerializeToString()


def _trace(policy: ExportedPolicy, opset: int) -> Any:
    batch = {0: torch.export.Dim("batch", max=2**31)}  # PyTorch 2.7 needs a limit
    try:
        with torch.no_grad(), _quietly():
            return torch.onnx.export(
                policy,
                (list(policy.examples.values()),),
                input_names=list(policy.examples),
                output_names=policy.output_names,
                dynamic_shapes=([batch] * len(policy.examples),),
                opset_version=opset,
                dynamo=True,  # the default only from PyTorch 2.9
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"The model cannot be traced ({cause}). Custom modules must work with torch.export.") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings, which are about its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
