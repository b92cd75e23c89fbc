# DetCLIP with its paper's dictionary, batch and schedule, as reported by secondary sources.
extends: detclip
dictionary:
  min_count: 100
  max_concepts: 14000
train-rpn: &scale
  model: facebook/dinov2-base
  size: 798
  width: 256
  blocks: 4
  views: 12
  checkpoint_seconds: 300
train:
  <<: *scale
  batch_size: 128
  epochs: 12
  backbone_learning_rate: 0.00002
  text_learning_rate: 0.000028
