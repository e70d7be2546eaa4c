# From a folder of labelled ears to the best encoder that we know, in runs/ear-encoder/encoder.
#   earsweep run configs/ear-encoder.yaml --data path/to/ears
# It fine-tunes a ResNet-18, and then fits a projection on its layers. docs/accuracy.md has its results.
command: train
arch: resnet18.a1_in1k
recipe: fine-tune
fit: true
out: runs/ear-encoder
