"""The signatures of each task. Their inputs are vectors of strings."""
