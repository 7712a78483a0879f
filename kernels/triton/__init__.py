"""The Triton kernels. Every module but `tile_table` loads Triton."""
