"""Entries and their columns, stored in an LMDB catalog and immutable segments. Contains no image code."""
