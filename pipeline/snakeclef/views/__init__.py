"""From a photo to its views, and from their logits to one row. In NumPy and Pillow, for every runtime."""
