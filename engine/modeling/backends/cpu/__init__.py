"""The `cpu` backend: the binding of the kernels in csrc/model/cpu."""
