"""Importers for external model formats. An unused source weight raises an error that names it."""
