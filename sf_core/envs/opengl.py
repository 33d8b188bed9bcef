"""Finding an OpenGL back end for MuJoCo that works, with or without a display."""

import os
import subprocess
import sys

from sf_core.errors import UsageError

TRIAL = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 8, 8) as renderer:
    renderer.render()
"""


def choose_backend() -> None:
    """Set MUJOCO_GL to the first back end that can render, unless it is already set.

    Each is tried in a process of its own, because a broken one can abort, and cannot be unloaded.
    """
    if "MUJOCO_GL" in os.environ or sys.platform != "linux":
        return
    backends = ["glfw", "egl", "osmesa"] if "DISPLAY" in os.environ else ["egl", "osmesa"]
    for backend in backends:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", TRIAL], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if trial.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    raise UsageError("MuJoCo finds no OpenGL to draw with. Without a display, install OSMesa: apt install libosmesa6")
