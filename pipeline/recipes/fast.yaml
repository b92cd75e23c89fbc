# Labels on a laptop's CPU: one small pass of the detector and of the encoder, and no tiles or captions.
extends: default
propose:
  model: null
  detector_size: 480
  tiles: false
embed:
  size: 160
  views: 0
caption:
  enabled: false
