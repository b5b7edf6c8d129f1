"""Python's garbage collector, in the processes that are fedgen's own."""

import gc

_YOUNG_COLLECTIONS_PER_FULL = 1000


def collect_old_objects_rarely() -> None:
    """Full collections would search torch's objects again and again while it is imported.

    That takes most of a second. Young garbage is collected as often as before.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
