"""`farm doctor`: what this machine has, and whether its device computes what `ref` does."""
