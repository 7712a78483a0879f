"""Converts existing models and redirects torch's attention function."""
