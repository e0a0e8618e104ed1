"""Image factories, reference implementations and process helpers that tests share."""
