"""Index lookups that turn proposals into candidates."""
