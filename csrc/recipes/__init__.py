"""How setup.py compiles each extension."""
