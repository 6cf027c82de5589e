"""NumPy twins of the linear algebra kernels."""

TILE = 2**16  # the entries that a twin works on at a time, which bounds its temporaries
