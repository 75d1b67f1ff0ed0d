"""Turns texts, labels, images and audio into the inputs of a network."""
