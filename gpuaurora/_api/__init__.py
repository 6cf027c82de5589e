"""The public fitting calls. Each checks its arguments, makes a plan and runs it."""
