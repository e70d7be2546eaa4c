# PaW-ViT's table with choices that are ours, and not the paper's. It takes the flags of paw-vit.yaml.
# All ears are mirrored to face one way, so a class is a subject and the data needs no `side` column.
# A tenth of the people is held out, and chooses the best epoch.
command: table
recipe: paw-vit
archs: [vit-t, vit-s, vit-b, vit-l]
rows: [resize, mask, segmentation, landmark, union, intersection]
repeats: 5
orient: auto
validation: 0.1
out: runs/paw-vit-oriented
