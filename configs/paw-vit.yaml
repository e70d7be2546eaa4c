# PaW-ViT's Table I: four variants, six preprocessings and five seeds, each tested on every test set.
#   earsweep run configs/paw-vit.yaml --data uerc2023.csv --tests opib.csv awe.csv wput.csv earvn.csv
# The paper trains on UERC 2023. Each set needs landmarks: a `landmarks` column in its manifest, or one model
# for all as --landmarks. Without any, add --rows resize,mask,segmentation.
# Masks are made by SAM unless a manifest has a `mask` column. For several GPUs, start it with torchrun.
command: table
archs: [vit-t, vit-s, vit-b, vit-l]
rows: [resize, mask, segmentation, landmark, union, intersection]
repeats: 5
epochs: 100
batch: 128
orient: auto
out: runs/paw-vit
