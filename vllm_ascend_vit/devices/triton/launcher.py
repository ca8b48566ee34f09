"""How a device wants kernels tiled and launched."""

from dataclasses import dataclass
from math import gcd
from typing import Any


def block(size: int) -> int:
    """The smallest extent of a tile that covers `size`: Triton takes only powers of two."""
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Launcher:
    tile_elements: int
    """The largest tile, a power of two. A kernel holds a handful of them in fp32."""
    programs: int
    """The largest grid. Each program loops over its share of the tasks."""

    def tile_rows(self, width: int) -> int:
        """How many rows of this width make a tile."""
        return max(self.tile_elements // block(width), 1)

    def launch(self, kernel: Any, tasks: int, **arguments: Any) -> None:
        if tasks:
            kernel[(min(tasks, self.programs),)](**arguments)


def aligned(**strides: int) -> dict[str, int]:
    """The strides as kernel arguments, with their common alignment as `ALIGN`.

    Strides can follow the number of rows, so no kernel is specialised on them. The alignment is all that a compiler
    needs to vectorise, and Triton's own test, for multiples of 16, misses heads of 72.
    """
    return {**strides, "ALIGN": gcd(8, *strides.values())}
