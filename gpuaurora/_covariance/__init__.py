"""Robust covariances, and errors that are not independent."""
