# LLMDet: DECOLA's labels and query head, with a language model's caption losses on the detector's features.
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
train:
  head: query
  epochs: 4
  learning_rate: 0.003
llmdet:
  enabled: true
