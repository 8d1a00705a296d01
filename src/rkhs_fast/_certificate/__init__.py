"""Proofs of how near a model is to the exact optimum, by duality."""
