"""Input sources: directories, archives and metadata tables."""
