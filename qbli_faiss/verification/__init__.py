"""Verification of one query region against one entry. It searches no index."""
