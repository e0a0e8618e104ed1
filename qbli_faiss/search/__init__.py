"""The search pipeline: proposals, retrievers, verification and re-rankers."""
