"""Finds the audio streams of files that libsndfile would read in part, or misread."""
