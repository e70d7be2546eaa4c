"""Check this machine: whether each back end is right, and how fast each stage is."""
