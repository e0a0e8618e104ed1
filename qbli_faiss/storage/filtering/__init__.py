"""Metadata filters: expression parsing, term encoding and the inverted index."""
