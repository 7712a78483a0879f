"""What every adapter to a host (torch's function and modules, transformers) shares."""
