"""The Triton kernels. Names in capitals are constants of one compiled kernel.

Batch invariance is a fixed order of sums, so there are no atomics and no autotuning.
"""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    """The compiler may fuse no product and sum unasked, or two compilations of one formula could
    round it differently. Only float32's matrix products ask, and around those `fma` is spelled."""
    kernel[grid](*arguments, **{"enable_fp_fusion": False, **options})
