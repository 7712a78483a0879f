"""Attention in tensor operations: the specification, and the derivatives that have no kernel."""
