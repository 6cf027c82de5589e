"""Iteratively reweighted least squares, as traced functions that NumPy and the kernels both run.

A fit alternates a sweep over the rows, which sums what `rows` gives for each, with a solve and a decision from `steps`.
`state` holds what they exchange.
"""
