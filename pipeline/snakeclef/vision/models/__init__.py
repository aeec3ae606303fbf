"""Building a network from timm, and storing it."""
