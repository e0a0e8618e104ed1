"""Image synthesis for simulated queries. A change in the order of random draws changes every seeded image."""
