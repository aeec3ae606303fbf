"""A trained recipe in use: export, identify and explain."""
