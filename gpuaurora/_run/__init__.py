"""Runs a fit over a whole batch, in pieces where that bounds memory or uses more cores."""
