"""The all-pairs scorer: a plan that fits the memory, a buffer of templates, and the executor of the tiles."""
