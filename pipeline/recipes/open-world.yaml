# For objects that the pretrained proposer was not trained on. It proposes many of them with low objectness,
# so every proposal is kept and the encoder's class score has more weight.
propose:
  min_objectness: 0
  mirror: true
  tile_size: 640
embed:
  view_gain: 0.001
label:
  objectness_weight: 0.4
