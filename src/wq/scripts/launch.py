"""Runs a script in any Python, with its libraries hidden from the garbage collector: MODULE,... SCRIPT ARGUMENT...

They make a million objects, which every collection would go through.
"""

import atexit
import gc
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path

libraries, sys.argv = sys.argv[1].split(","), sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)
# AWQ's search makes and drops tensors of a gigabyte, and spends most of its time faulting in small pages.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# At exit Triton reports frozen objects as leaks, which would bury the reason for a failure.
atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))
gc.disable()
for library in libraries:
    import_module(library)
gc.freeze()
gc.enable()
runpy.run_path(sys.argv[0], run_name="__main__")
