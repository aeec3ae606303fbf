"""Name a species from photos."""
