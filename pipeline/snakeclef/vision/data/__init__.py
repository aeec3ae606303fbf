"""From photos to batches: decoding, augmentation, TTA views and samplers."""
