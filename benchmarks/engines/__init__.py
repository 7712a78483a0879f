"""Patched models beside the engines that users would otherwise export them to."""
