"""Data types that the library, the CLI and the service share."""
