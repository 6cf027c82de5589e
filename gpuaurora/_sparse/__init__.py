"""One large sparse penalised least-squares problem: its normal equations, and their direct and iterative solution."""
