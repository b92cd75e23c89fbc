# The whole graph on large models, for GPUs of 24 GB or more. It has run only with tiny models, and is not tuned.
propose:
  detectors: [google/owlv2-large-patch14-ensemble]  # self-trained on web images
  grounders: [iSEE-Laboratory/llmdet_large]  # 51.1 AP on LVIS minival, under Apache-2.0
  model: null
embed:
  model: google/siglip2-so400m-patch16-384  # trained for dense features too, which box pooling requires
  size: 512
  views: 12
  view_size: 256
caption:
  model: Qwen/Qwen3-VL-8B-Instruct  # set caption.vllm or caption.servers to serve it
  image_size: 768
  max_tokens: 320
  min_words: 60
train:
  model: facebook/dinov2-base
  size: 672
  width: 256
  blocks: 3
  views: 24
  batch_size: 32
  learning_rate: 0.002
  backbone_learning_rate: 0.00002
  checkpoint_seconds: 300
