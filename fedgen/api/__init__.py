"""What the commands, and programs that import fedgen, call."""
