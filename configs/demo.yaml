# A first run that needs no network and no GPU. The sentences are synthetic, made from a small
# German-English grammar, so their BLEU says nothing about quality on real text.
defaults:
  - optimization: inverse_sqrt

pipeline:
  balance: [4, 4]  # The encoder, then the decoder.
  chunks: 4
common:
  cpu: true
  log_interval: 50
data:
  path: data/synthetic
  corpus: synthetic
  vocab_size: 512
  max_tokens: 1024
model:
  encoder_layers: 2
  encoder_embed_dim: 64
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4
  decoder_layers: 2
  decoder_attention_heads: 4
  dropout: 0.0
  share_all_embeddings: true
optimization:
  lr: 5e-3
  warmup_updates: 100
  max_epoch: 1
validation:
  eval_bleu: true
  eval_bleu_print_samples: true
generation:
  max_len_a: 1.2
  max_len_b: 10
checkpoint:
  save_dir: checkpoints/demo
  best_checkpoint_metric: bleu
  no_epoch_checkpoints: true
