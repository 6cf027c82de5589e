"""Batched Householder QR, and exact sums and inner products."""
