"""The same primitives in plain NumPy."""

TILE = 2**16  # the entries that a twin works on at a time, which bounds its temporaries
