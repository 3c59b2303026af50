"""Sparse products, the randomised SVD, k-means and neighbours, on any device."""
