# DECOLA with its paper's decoder, batches, schedules and self-labelling.
extends: decola
train-rpn: &scale
  model: facebook/dinov2-base
  size: 798
  width: 256
  blocks: 6
  views: 24
  batch_size: 16
  checkpoint_seconds: 300
train-grounder:
  <<: *scale
  steps: 360000
  max_images: 120000
  layers: 6
  queries: 300
  backbone_learning_rate: 0.00002
ground:
  concepts: texts
  one_box: true
  sizes: [240, 280, 320, 360, 400]
  nms_iou: 0.9
train:
  <<: *scale
  steps: 360000
  batch_size: 80  # on each of eight GPUs, two images with human boxes and eight without
  human_share: 0.2
  backbone_learning_rate: 0.00002
