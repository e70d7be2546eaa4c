# The layer-sweep paper's experiment on UBIPr: one frontal image per eye, session and distance, of the eyes
# that have two sessions, cropped to 7.6 radii, right eyes mirrored, each eye a subject, on the paper's pairs.
#   earsweep run configs/ubipr.yaml --data path/to/UBIPeriocular
# For another of its networks, add --model, --size and --out as in that network's config.
# The paper has 1,718 images, 7,722 genuine and 29,412 impostor pairs. It does not list its images,
# so a warning says if the selection here gives other counts.
command: sweep
model: resnet18.tv_in1k
size: 224
where: [pose=0, gaze=0]
one-per: [subject, session, distance]
min-sessions: 2
expect: [images=1718, subjects=172]
align: eye
orient: labels
norms: all
protocol: first-second
out: runs/ubipr-resnet18
