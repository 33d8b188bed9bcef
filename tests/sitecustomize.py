"""Python imports this at launch in the programs that the tests start, which have this folder on their path.

Most live just long enough to import PyTorch, and would spend a third of that time searching its objects for garbage.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
atexit.register(gc.freeze)

if gpus := os.environ.get("PRETEND_GPUS"):
    from pretend_cuda import pretending

    (for_good := pretending(int(gpus))).__enter__()
