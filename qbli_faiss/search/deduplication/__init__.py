"""Grouping of copies: `candidates` links similar entries, and `grouping` splits each linked cluster."""
