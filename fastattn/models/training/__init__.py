"""Data, optimisers and training runs."""
