"""Whole-collection operations: statistics, rebuild, integrity check, backup, export and import."""
