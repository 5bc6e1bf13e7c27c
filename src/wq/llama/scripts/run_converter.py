"""Runs SCRIPT ARGUMENTS..., sparing it the garbage collector's passes over torch and transformers."""

import gc
import runpy
import sys
from importlib import import_module

gc.disable()
for library in ("torch", "transformers.models.auto.tokenization_auto", "transformers.activations"):
    import_module(library)
gc.freeze()
gc.enable()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
