"""Feature extraction: from a decoded page to its column values, with no storage access."""
