"""The same primitives in plain NumPy. A model has the same arithmetic alone as in a batch."""
