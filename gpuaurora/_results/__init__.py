"""The objects that fitting calls return."""
