"""Readers of labeled, tagged and paired examples."""
