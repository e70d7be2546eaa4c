# From a folder of labelled ears to the best encoder that we know, in runs/ear-encoder/encoder.
#   earsweep run configs/ear-encoder.yaml --data path/to/ears
# It fine-tunes a ConvNeXt-T, and then fits a projection on its layers. docs/accuracy.md has its results.
command: train
arch: convnext_tiny.fb_in22k
recipe: fine-tune
fit: true
out: runs/ear-encoder
