"""The thresholds that affect only speed. Any values give the same results, up to rounding.

`python -m bench.tuning` times each entry against its alternatives, and the CPU's values come from
it. Of the accelerator's, only the tile size and the way to invert a tile rest on timings (an H200).
"""

from typing import NamedTuple

from gpjax_lite.runtime.devices import platform

NEVER = 2**62


class Tuning(NamedTuple):
    """Sizes count rows, unless their name says otherwise."""

    # Dense matrices
    least_tile: int  # of a tiled covariance
    usual_tile: int
    most_tiles: int  # along one side; beyond this, tiles grow
    batched_tile: int  # tiles up to this size are updated in one batched product
    inverse_by_product: bool  # whether one tile is inverted as L⁻ᵀ L⁻¹, or else by two solves
    halved_inverse: int  # from this size, those solves go by halves
    cholesky_block: int  # a Cholesky factorisation is halved down to blocks of this size
    inverse_block: int  # a triangular inverse is halved down to blocks of this size
    solve_block: int  # a solve with many columns is halved down to blocks of this size
    symmetric_block: int  # a symmetric or triangular product is halved down to this size
    # Work that is streamed
    chunk_scale: int  # multiplies the entries of a chunk of rows
    product_tile: int  # of a matrix-free product
    neighbour_chunk: int  # of the small regressions in a preconditioner
    sparse_group: int  # entries of each row of a sparse matrix that are applied at once
    quadrature_chunk: int  # points whose predictive distributions are integrated at once
    # State-space models
    parallel_scan: bool  # whether pieces are joined in logarithmic depth
    narrow_state: int  # up to this many states and features, the filter goes row by row
    smoothed_state: int  # up to this many states, a posterior keeps every row's smoothed state
    smoother_batch: int  # pieces that are smoothed at once
    unrolled: int  # steps of a recurrence on small arrays that make one pass of its loop
    # Fits
    lockstep: bool  # whether a batch advances its datasets side by side
    lockstep_chunk: int  # datasets on a device at once
    lockstep_round: int  # a round of steps takes at least this many of them, finished or not


TUNINGS = {
    "cpu": Tuning(
        least_tile=128,
        usual_tile=256,
        most_tiles=16,
        batched_tile=176,
        inverse_by_product=False,
        halved_inverse=96,
        cholesky_block=700,
        inverse_block=128,
        solve_block=128,
        symmetric_block=200,
        chunk_scale=1,
        product_tile=384,
        neighbour_chunk=128,
        sparse_group=1,
        quadrature_chunk=64,
        parallel_scan=False,
        narrow_state=7,
        smoothed_state=4,
        smoother_batch=16,
        unrolled=1,
        lockstep=False,
        lockstep_chunk=16_384,
        lockstep_round=64,
    ),
    "accelerator": Tuning(
        least_tile=2048,
        usual_tile=2048,
        most_tiles=8,
        batched_tile=0,
        inverse_by_product=True,
        halved_inverse=NEVER,
        cholesky_block=NEVER,
        inverse_block=NEVER,
        solve_block=NEVER,
        symmetric_block=NEVER,
        chunk_scale=64,
        product_tile=4096,
        neighbour_chunk=8192,
        sparse_group=NEVER,
        quadrature_chunk=2048,
        parallel_scan=True,
        narrow_state=7,
        smoothed_state=4,
        smoother_batch=256,
        unrolled=12,
        lockstep=True,
        lockstep_chunk=16_384,
        lockstep_round=4096,
    ),
}


def tuning() -> Tuning:
    """The thresholds for the default device."""
    return TUNINGS["cpu" if platform() == "cpu" else "accelerator"]
