"""Perplexity, entity F1, BLEU and error rates."""
