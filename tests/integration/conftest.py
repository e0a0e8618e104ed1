import os

import pytest


@pytest.fixture
def disabled_fsync(monkeypatch):
    """Skip `fsync`, which dominates a test that writes many segments, and matters only after power loss."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
