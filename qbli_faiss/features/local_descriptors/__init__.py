"""Keypoint detection and description."""
