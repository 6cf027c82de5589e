"""The kernels on the CPU: a compiler, its cache, and launches on every core."""
