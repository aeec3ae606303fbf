"""What a command works on: its context, its data's name, and its jobs."""
