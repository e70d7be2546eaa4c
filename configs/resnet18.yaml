# One of the layer-sweep paper's six networks: every layer, under all five norms.
#   earsweep run configs/resnet18.yaml --data path/to/images
# The paper's own pairs are --protocol first-second.
command: sweep
model: resnet18.tv_in1k
size: 224
norms: all
protocol: all-pairs
out: runs/resnet18
