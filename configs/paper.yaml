# The layer-sweep paper's whole experiment: six networks under five norms, three handcrafted features and
# nine fusions. Its Tables II and III and its Figures 3 to 6 land in runs/paper/report.html.
#   earsweep run configs/paper.yaml --data path/to/images
# On UBIPr, add what ubipr.yaml has:
#   --where pose=0 --where gaze=0 --one-per subject,session,distance --min-sessions 2 --align eye
command: study
# The paper uses MATLAB's ResNets. Of timm's weights, tv_in1k follows their classic training recipe.
cnns: [resnet18.tv_in1k, resnet50.tv_in1k, resnet101.tv_in1k]
vits:
  - vit_tiny_patch16_384.augreg_in21k_ft_in1k
  - vit_small_patch16_384.augreg_in21k_ft_in1k
  - vit_base_patch16_384.augreg_in21k_ft_in1k
handcrafted: [lbp, hog, sift]
norms: all
fuse-norm: channel
protocol: first-second
# The lower half of Table III: early layers of both networks. The paper picks them by eye. This searches the
# range that its picks lie in: up to 200,000 learnables of the CNN, and the first half of the ViT.
shallow: true
out: runs/paper
