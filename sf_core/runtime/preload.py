"""Imported by the fork server alone: what every child needs, loaded once."""

import atexit
import gc
import os
import signal

import sf_core.runtime.child
import sf_core.runtime.wiring  # noqa: F401
from sf_core.stopping import STOP_SIGNALS

gc.freeze()  # a child's collections would write to these objects, and so copy the pages that hold them
os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS))
atexit.register(os._exit, 0)  # it has nothing to save, and unloading PyTorch would keep it running after us
