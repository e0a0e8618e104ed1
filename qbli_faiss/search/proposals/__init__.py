"""Detection of the regions of a page that may hold a picture."""
