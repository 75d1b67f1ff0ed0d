"""Batching, and the runners that score and generate for the tasks."""
