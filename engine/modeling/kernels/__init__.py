"""The binding of the CPU kernels in csrc/cpu/model."""
