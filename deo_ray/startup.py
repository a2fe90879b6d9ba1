"""Starting a process quickly."""

import gc


def spare_full_collections() -> None:
    """Importing torch makes a million lasting objects, which Python would otherwise scan several times."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
