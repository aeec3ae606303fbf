"""The stages. Each is one function from artifacts to artifacts, and does nothing when it is up to date."""
