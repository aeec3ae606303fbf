"""A trained network's outputs: logits for each view, and Grad-CAM."""
