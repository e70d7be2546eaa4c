"""The names of the norms and the handcrafted models. Apart from torch, so that `--help` can show them."""

NORMS = ("channel", "patch", "whole", "spatial-mean", "channel-mean")
HANDCRAFTED = ("lbp", "hog", "sift")
