"""The seven stages. Each file has a dataclass of the inputs with the output's key, and a function with the method."""
