"""The primitives of IRLS in plain NumPy."""
