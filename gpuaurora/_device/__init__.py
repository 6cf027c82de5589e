"""Choosing a device, and compiling, launching and moving arrays on it. Knows no statistics."""
