# DetCLIP: detection, grounding and image-text records in one training. No weights were trained on COCO's boxes.
dictionary:
  enrich: true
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
  head: atss
  epochs: 8
  box_loss_from: [detection]
