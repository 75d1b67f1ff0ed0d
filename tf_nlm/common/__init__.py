"""Argument validation, atomic writes and type aliases, for every other package."""
