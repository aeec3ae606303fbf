"""Everything after the logits, as array arithmetic: priors, the ensemble and metrics."""
