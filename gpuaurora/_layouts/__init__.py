"""Ways that rows make models other than by a stack: groups, windows and scans. A layout describes rows, and no more."""
