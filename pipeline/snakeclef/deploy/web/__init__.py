"""`snakeclef serve`: a page and HTTP calls for an exported model."""
