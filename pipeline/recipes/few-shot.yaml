# For uncommon objects, given about ten exhaustively annotated images.
# The proposer is trained on those boxes; class scores and thresholds are calibrated on them, as in every recipe.
train-rpn:
  enabled: true
  views: 16
  open_world: false
  background_weight: 1
propose:
  detectors: []
  min_objectness: 0.05
embed:
  model: google/siglip-base-patch16-224
