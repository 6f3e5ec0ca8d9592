"""Importing PyTorch and Umbel without the garbage collector's work, in the processes that Umbel owns."""

import gc
import importlib
import sys


def preload(module: str) -> None:
    """Import a module with the garbage collector off, and exempt all that exists afterwards from later collections.

    PyTorch's import makes hundreds of thousands of objects that live as long as the process. The collector would search
    them again and again while they load, and once more when the interpreter exits.

    Call this only before any user's code is loaded. An exempt object in a reference cycle is never finalised, so a file
    that a user's module has left open would not be flushed.
    """
    if module in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
