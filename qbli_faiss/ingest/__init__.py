"""The write path: from files and items to committed entries."""
