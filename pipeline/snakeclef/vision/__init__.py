"""Everything that needs torch: models, augmentation, losses, the loop and prediction."""
