"""The parts of rich that gradpdb uses, imported without touching the program's random numbers."""

import random

_state = random.getstate()
try:
    from rich.cells import cell_len, set_cell_size
    from rich.color import ColorSystem
    from rich.style import Style  # draws a number when it is first imported
finally:
    random.setstate(_state)

__all__ = ["ColorSystem", "Style", "cell_len", "set_cell_size"]
