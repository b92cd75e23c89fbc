# The whole graph, on small models that run on a CPU. docs/settings.md lists every key.
propose:
  detectors: [google/owlvit-base-patch32]
  model: facebook/detr-resnet-50
embed:
  model: google/siglip2-base-patch16-224
caption:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
train:
  model: facebook/dinov2-small
