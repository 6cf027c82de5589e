"""Nonlinear least squares and Poisson likelihood, by the method of Levenberg and Marquardt within bounds."""
