"""The algorithms of a fit, written once over the primitives."""
