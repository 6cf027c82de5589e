"""What an expert would write without gpuaurora. Most are written once, for any of the `libraries`."""
