"""From a formula and a frame to arrays. Imported on use, since it needs the extra "frames"."""
