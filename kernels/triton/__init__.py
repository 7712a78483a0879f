"""The Triton kernels. Importing any module of this package loads Triton."""
