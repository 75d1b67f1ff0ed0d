"""Factories, references and subprocess runners that the tests share."""
