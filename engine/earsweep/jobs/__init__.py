"""One file per command, and the result classes in `results`."""
