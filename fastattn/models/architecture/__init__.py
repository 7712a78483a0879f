"""The encoder-decoder's configuration and layers."""
