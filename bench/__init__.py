"""Check and time gpuaurora beside what a user would pick instead. Run ``python -m bench --help``."""
