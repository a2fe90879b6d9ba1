"""Starting and ending a process quickly."""

import atexit
import gc


def spare_full_collections() -> None:
    """Importing torch makes a million lasting objects, which Python would scan several times, and again at exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
