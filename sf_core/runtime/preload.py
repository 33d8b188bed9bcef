"""Imported by the fork server alone: what every child needs, loaded once."""

import atexit
import gc
import os

import sf_core.runtime.child
import sf_core.runtime.probing
import sf_core.runtime.wiring  # noqa: F401

gc.freeze()  # a child's collections would write to these objects, and so copy the pages that hold them
atexit.register(os._exit, 0)  # it has nothing to save, and unloading PyTorch would keep it running after us
