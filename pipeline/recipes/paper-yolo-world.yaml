# YOLO-World-L from random weights, with its paper's batch, schedule, image size and image filter.
extends: yolo-world
select:
  min_image_score: 0.3
train:
  model: darknet-l
  size: 640
  width: 512
  blocks: 3
  views: 100
  mosaic: 1
  box_loss_from: [detection, grounding]
  batch_size: 512
  epochs: 100
  learning_rate: 0.002
  backbone_learning_rate: 0.002
  checkpoint_seconds: 300
