"""Peers that need a compiler or another package. Each module has `prepare(inputs)`."""
