"""Writes flags.md, beside this file, from the dataclasses that define the flags."""

from pathlib import Path

from sf_core.config.command_line import argument_shape, describe_default
from sf_core.config.commands import (
    SWEEP_SECTIONS,
    CloneConfig,
    CollectConfig,
    EnjoyConfig,
    EvalConfig,
    ExportConfig,
    PullConfig,
    PushConfig,
    ReportConfig,
    SearchConfig,
    SourcesConfig,
)
from sf_core.config.flags import flags_of
from sf_core.envs.registry import installed_families
from sf_core.settings.algorithms import TRAINING_SECTIONS, documented_defaults

HEAD = """# Flag reference

`python docs/make_flags.py` writes this page. A default may be followed by those of
[the default recipe](defaults.md), and by those of env families, which do not use that recipe. Every command but `pull`
and `report` takes the flags of the first two tables. `clone`, `sweep` and `search` take
all those of `train`, and `search` also has the flags of `sweep` for the back end and for Slurm.
"""


def page() -> str:
    families = sorted(installed_families(), key=lambda family: str(family.options.__doc__))
    tuned = documented_defaults() | {str(family.options.__doc__): family.defaults for family in families}
    commands = {
        "train": [SourcesConfig, *TRAINING_SECTIONS, *(family.options for family in families)],
        "enjoy": [EnjoyConfig],
        "eval": [EvalConfig],
        "export": [ExportConfig],
        "push": [PushConfig],
        "pull": [PullConfig],
        "collect": [CollectConfig],
        "clone": [CloneConfig],
        "sweep": list(SWEEP_SECTIONS),
        "search": [SearchConfig],
        "report": [ReportConfig],
    }
    lines = [HEAD]
    for command, sections in commands.items():
        lines.append(f"## {command}\n")
        for section in dict.fromkeys(sections):
            lines += [f"### {section.__doc__}\n"] * (len(sections) > 1) + ["| Flag | Default | Meaning |", "|-|-|-|"]
            for flag in flags_of(section).values():
                default = describe_default(flag, tuned if command == "train" else {})[1:-1]
                shape = argument_shape(flag)["metavar"]
                choices = f" One of {shape.replace('|', ', ')}." * (
                    "|" in shape and flag.type not in (bool, bool | None)
                )
                meaning = (flag.help + choices).replace("*", r"\*")
                lines.append(f"| `--{flag.name}`{f', `{flag.short}`' * bool(flag.short)} | {default} | {meaning} |")
            lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page())
