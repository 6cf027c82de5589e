"""The same primitives in plain NumPy."""
