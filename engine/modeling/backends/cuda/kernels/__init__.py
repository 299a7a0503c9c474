"""The Triton kernels. Names in capitals are constants of one compiled kernel.

Batch invariance is a fixed order of sums: no atomics and no autotuning. A product that feeds a sum
is written as `fma`, so that two compilations of one formula cannot round it differently.
"""
