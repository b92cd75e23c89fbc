# LLMDet as in its paper: MM-Grounding-DINO, fine-tuned with a 0.5B language model on large models' quadruples.
extends: gpu
train:
  size: 800
  batch_size: 16
  steps: 150000
llmdet:
  enabled: true
  detector: openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_v3det
  model: Qwen/Qwen2-0.5B-Instruct
  align_steps: 17500  # one epoch of a million samples, on eight GPUs
  align_batch_size: 8
  captioned_share: 1
  regions_an_image: 16
  fine_grid: 27
  coarse_grid: 20
  max_tokens: 470  # 1,600 in total, minus the visual tokens
  lora_rank: 128
  learning_rate: 0.0001
