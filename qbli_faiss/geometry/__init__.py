"""Homographies, quadrilaterals and image warping."""
