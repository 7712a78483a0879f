"""The problem that a call describes, and the checks of its arguments."""
