"""The curves of many runs as one table. This implements `sf_core.load_curves`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sf_core.errors import UsageError, did_you_mean
from sf_core.experiment.folder import find_runs
from sf_core.experiment.summaries import CurveReader, tag_of


def curve_rows(places: Sequence[Path], tags: Collection[str]) -> list[dict[str, Any]]:
    """Return a row for each point of the curves with these tags or statistics' names, or of all if there are none."""
    rows: list[dict[str, Any]] = []
    wanted, found = {tag for name in tags for tag in (name, tag_of(name))}, set[str]()
    for run in find_runs(places):
        about = {"run": str(run.path), "seed": run.read_config().get("seed")}
        policies = sorted(int(path.name) for path in run.summaries.parent.glob("*") if path.name.isdecimal())
        for policy in policies:
            curves = CurveReader(run.of_policy(policy).summaries).read()
            found |= curves.keys()
            rows += (
                {**about, "policy": policy, "tag": tag, **point._asdict()}
                for tag, points in curves.items()
                if tag in wanted or not wanted
                for point in points
            )
    for name in (name for name in tags if not found & {name, tag_of(name)}):
        raise UsageError(f"No run has a curve {name}. {did_you_mean(name, found, 'Leave out tags= to read them all.')}")
    return rows
