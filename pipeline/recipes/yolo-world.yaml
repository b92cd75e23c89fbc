# YOLO-World, from human boxes for some classes and names or captions for the rest. No weights were trained on COCO's boxes.
ingest:
  masks: true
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
  head: yolo
  model: timm/mobilenetv3_large_100.ra_in1k
  size: 384
  names_an_image: 80
