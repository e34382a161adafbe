# The quickest way that we found to a small model as good as that of multi30k.yaml. It was tuned on
# Multi30k's validation set. Under three epochs leave no time to overfit, so there is no dropout.
# It names no end and no length limit, so both follow the data: 720 updates for Multi30k.
data:
  path: data/multi30k
  corpus: multi30k
  source_lang: de
  target_lang: en
  vocab_size: 4000
  max_tokens: 2048
model:
  encoder_layers: 2
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 2
  decoder_attention_heads: 4
  decoder_normalize_before: true
  dropout: 0.0
  share_all_embeddings: true
optimization:
  optimizer: muon
  lr: 1e-2
  muon_momentum: 0.85
  adam_betas: [0.9, 0.98]
  weight_decay: 0.2
  label_smoothing: 0.1
  lr_scheduler: polynomial_decay
  warmup_updates: 60
validation:
  eval_bleu: true
  eval_bleu_print_samples: true
checkpoint:
  save_dir: checkpoints/multi30k_quick
  best_checkpoint_metric: bleu
  no_epoch_checkpoints: true
