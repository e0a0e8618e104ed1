"""Descriptors of a whole image or region."""
