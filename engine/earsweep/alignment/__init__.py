"""Orientation, masks, the eye crop and the fan warp. `methods.py` lists the alignments."""
