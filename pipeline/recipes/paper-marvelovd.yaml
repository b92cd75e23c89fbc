# MarvelOVD with its paper's batch, schedule and image size.
extends: marvelovd
train-rpn: &scale
  model: facebook/dinov2-base
  size: 798
  width: 256
  blocks: 3
  views: 24
  batch_size: 16
  steps: 90000
  checkpoint_seconds: 300
train:
  <<: *scale
  backbone_learning_rate: 0.00002
mining:
  burn_in: 0.0056  # 500 steps
