"""Our checkpoints, and transformers' pretrained models."""
