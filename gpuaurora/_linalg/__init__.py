"""Batched Householder QR, and compensated sums and inner products."""
