"""What people read: validation scores, the report and the model card."""
