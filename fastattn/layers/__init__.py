"""Fused layers on the CPU: attention with its projections, and the feed-forward network."""
