"""Runs a planned call over a whole batch, in chunks that bound its memory."""
