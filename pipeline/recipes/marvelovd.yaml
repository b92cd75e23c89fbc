# MarvelOVD: human boxes for some classes, and only names for the rest. No weights were trained on COCO's boxes.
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
ground:
  enabled: false
caption:
  enabled: false
train:
  head: two-stage
  epochs: 3
  encoder_weight: 0.35
  learning_rate: 0.002
