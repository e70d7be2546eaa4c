# The layer-sweep paper's whole experiment: six networks under five norms, three handcrafted features and
# nine fusions. Its Tables II and III and its Figures 3 to 6 land in runs/paper/report.html.
#   earsweep run configs/paper.yaml --data path/to/images
# On UBIPr, add --where pose=0 --min-sessions 2 --align eye, as ubipr.yaml has them.
command: study
cnns: [resnet18.a1_in1k, resnet50.a1_in1k, resnet101.a1_in1k]
vits:
  - vit_tiny_patch16_384.augreg_in21k_ft_in1k
  - vit_small_patch16_384.augreg_in21k_ft_in1k
  - vit_base_patch16_384.augreg_in21k_ft_in1k
handcrafted: [lbp, hog, sift]
norms: all
fuse-norm: channel
protocol: first-second
# For the lower half of Table III. The paper picks those layers by eye.
max-learnables: 8M
out: runs/paper
