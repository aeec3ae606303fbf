"""The training steps: the feature cache, the linear probe and fine-tuning."""
