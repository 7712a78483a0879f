"""Checkpoints, pretrained models and vocabularies."""
