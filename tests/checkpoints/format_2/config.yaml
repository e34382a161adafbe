pipeline:
  balance: [3, 3]
  devices: ["0", "1"]
  chunks: 2
  checkpoint: never
  schedule: "1f1b"
  backend: auto
  share_devices: false
  memory_cap: null
  timeout: 600.0
  data_parallel: 1
common:
  seed: 1
  cpu: true
  bf16: false
  fp16: false
  tf32: false
  fp16_init_scale: 128.0
  fp16_scale_window: null
  min_loss_scale: 0.0001
  log_interval: 1
  log_format: null
  tensorboard_logdir: null
  profile: false
data:
  path: toy
  corpus: null
  archive: null
  source_lang: de
  target_lang: en
  bpe: none
  bpe_codes: null
  tokenizer: null
  vocab_size: 8000
  joined_dictionary: true
  train_subset: train
  valid_subset: valid
  max_tokens: null
  batch_size: 8
  required_batch_size_multiple: 8
  max_tokens_valid: null
  batch_size_valid: null
model:
  arch: transformer
  factory: null
  encoder_layers: 1
  encoder_embed_dim: 8
  encoder_ffn_embed_dim: 8
  encoder_attention_heads: 2
  encoder_normalize_before: false
  decoder_layers: 1
  decoder_embed_dim: 8
  decoder_ffn_embed_dim: 8
  decoder_attention_heads: 2
  decoder_normalize_before: false
  activation_fn: relu
  dropout: 0.1
  attention_dropout: 0.0
  activation_dropout: 0.0
  share_decoder_input_output_embed: false
  share_all_embeddings: true
  max_source_positions: 1024
  max_target_positions: 1024
optimization:
  max_epoch: 0
  max_update: 60
  stop_time_hours: 0.0
  update_freq: [1]
  clip_norm: 0.0
  label_smoothing: 0.0
  adam_betas: [0.9, 0.999]
  adam_eps: 1.0e-08
  weight_decay: 0.0
  lr: 0.02
  lr_scheduler: fixed
  warmup_updates: 0
  warmup_init_lr: -1.0
  stop_min_lr: -1.0
  min_lr: 0.0
  lr_period_updates: -1.0
  t_mult: 1.0
  lr_shrink: 0.1
validation:
  disable_validation: false
  validate_interval: 1
  validate_interval_updates: 0
  validate_after_updates: 0
  eval_bleu: false
  eval_bleu_print_samples: false
  patience: -1
generation:
  beam: 5
  lenpen: 1.0
  unkpen: 0.0
  max_len_a: 0.0
  max_len_b: 10
  min_len: 1
  remove_bpe: null
  detok: null
  sacrebleu_tokenizer: "13a"
checkpoint:
  save_dir: run
  no_save: false
  save_interval: 1
  save_interval_updates: 0
  no_epoch_checkpoints: false
  keep_last_epochs: -1
  keep_interval_updates: -1
  no_save_optimizer_state: false
  best_checkpoint_metric: loss
  maximize_best_checkpoint_metric: false
  restore_file: null
  finetune_from_model: null
  reset_optimizer: false
  reset_lr_scheduler: false
  reset_dataloader: false
  reset_meters: false
