"""The parser, and the commands that look at a run or tidy it."""
