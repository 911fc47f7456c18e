"""A kernel's loop nest, as a few independent choices.

Every nest is the same one, in which a choice that is not made is a loop of one pass:

    for each point of the other axes:
        for each block of rows, and each panel of columns:    # Blocks
            for each tile of the block's part of the panel:   # Tile, Simd
                for each step of the reduction:               # unroll, stride, Prefetch, Skipping
                    advance the tile's totals
                make the tile's stores

A long sum adds a loop over its sections, round the loop over a few blocks and panels (`abreast`).
"""

from __future__ import annotations

from typing import NamedTuple

from graphc.llvm.plan.statements import Kernel

GROUP = 1024
"""The terms of one running total. In float32, so many equal ones are off by 1e-5.

A multiple of `STRETCH`, so that a product's groups end at the same steps if it skips zeros.
"""


class Simd(NamedTuple):
    """Vectors of `lanes` run along this axis of the domain, whose positions are the columns."""

    axis: int
    lanes: int
    across: bool = False
    """Whether totals are taken with vectors along the reduction, whose lanes are then combined."""


class Tile(NamedTuple):
    """`rows × vectors` totals, which stay in registers. A panel is a tile's width of columns."""

    rows: int = 1
    vectors: int = 1


class Blocks(NamedTuple):
    """The rows run along this axis of the domain, and so many stay in cache at a time."""

    axis: int
    rows: int
    panels_first: bool = False
    """Whether the loop over panels is the outer one, so that a thread keeps the same panels."""


class Prefetch(NamedTuple):
    """A place that moves through a product's factor. Distances are elements past a tile's first."""

    factor: int
    lead: int
    per_step: int
    length: int
    """The elements that it covers at each step."""
    per_tile: int = 0
    """For each tile above this one in its block of rows."""
    into_l1: bool = False
    in_next_panel: bool = False
    """Whether distances are from where the next unit starts, instead of this tile."""


class Skipping(NamedTuple):
    """A row of a product visits only the steps at which its own factor is not 0."""

    densest: float
    """The share of such steps up to which that is quicker."""
    masks_along_the_sum: bool
    """Whether that factor's elements are adjacent along the sum, or else along the rows."""
    trusts_weights: bool
    """Whether the other factor is a fixed weight, which is found finite when it is written."""


class LoopNest(NamedTuple):
    simd: Simd
    tile: Tile = Tile()
    blocks: Blocks | None = None
    unroll: int = 0
    """Unless it is 0, a sum of just so many steps is written out, in a second copy of the nest."""
    stride: int = 1
    """The steps of the sum that each pass of its loop takes."""
    abreast: int = 0
    """Unless it is 0, so many units take a section of `GROUP` steps before any takes the next."""
    prefetches: tuple[Prefetch, ...] = ()
    prefetches_stores: bool = False
    """Whether a tile fetches what it will change in place before it takes its sums."""
    skipping: Skipping | None = None
    in_order: bool = False
    """Whether totals take their terms one by one, so that skipping zeros changes no bit."""
    is_shared: bool = False
    """Whether threads may take spans of its units."""
    cycles: float = 0
    """What `cost` makes of these choices."""

    @property
    def panel_width(self) -> int:
        return self.tile.vectors * self.simd.lanes

    def outer_axes(self, kernel: Kernel) -> list[int]:
        tiled = self.simd.axis, self.blocks.axis if self.blocks else None
        return [axis for axis in range(len(kernel.domain)) if axis not in tiled]

    def cuts_panels(self, kernel: Kernel) -> bool:
        """Whether a unit of work is one panel of one block, or else one point of the outer axes."""
        return self.blocks is not None or len(kernel.domain) < 2
