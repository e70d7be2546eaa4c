# PaW-ViT's Table I as the paper describes it: four variants, six preprocessings and five seeds.
#   earsweep run configs/paw-vit.yaml --data uerc2023.csv --tests opib.csv awe.csv wput.csv earvn.csv
# The paper trains on UERC 2023. Give it a `side` column, so that each side of a subject is a class.
# Each set needs landmarks: a `landmarks` column in its manifest, or one model for all as --landmarks.
# Without any, add --rows resize,mask,segmentation.
# Masks are made by SAM unless a manifest has a `mask` column. For several GPUs, start it with torchrun.
command: table
recipe: paw-vit
archs: [vit-t, vit-s, vit-b, vit-l]
rows: [resize, mask, segmentation, landmark, union, intersection]
repeats: 5
orient: none
validation: 0
# UERC's first 100 subjects are AWE's, which is a test set. For another training set, give --leave-out 0-0.
leave-out: 1-100
out: runs/paw-vit
