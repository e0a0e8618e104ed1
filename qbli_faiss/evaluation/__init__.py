"""Accuracy evaluation on degraded copies or labeled queries. The entry point is `measuring.evaluate`."""
