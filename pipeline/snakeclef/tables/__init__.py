"""Tables: one reader a layout, all giving one photo table; folds, scores and submissions."""
