"""Comparison of the content of two aligned images, which finds what was added, covered or recolored."""
