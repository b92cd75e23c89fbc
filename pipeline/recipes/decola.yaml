# DECOLA: human boxes for some classes, and names or captions for the rest. No weights were trained on COCO's boxes.
train-rpn:
  enabled: true
  epochs: 7
propose:
  detectors: []
embed:
  model: google/siglip-base-patch16-224
label:
  objectness_weight: 0.5
  fit_images: 0
train-grounder:
  aligned: true
  epochs: 4
select:
  ground_weight: 0.45
  ground_corners: 0.75
caption:
  enabled: false
train:
  head: query
  epochs: 4
  learning_rate: 0.003
