"""One large penalised system: its assembly, and its direct and iterative solution."""
