"""Named datasets and their downloads."""
