"""The encoder-decoder's layers."""
