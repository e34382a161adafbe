# What every default recipe has. config/recipe.py picks one of the files beside this one, and fits
# its length, its rate and its validations to the corpus and to the flags.
optimization:
  lr_scheduler: polynomial_decay
  label_smoothing: 0.1
  adam_betas: [0.9, 0.98]
  clip_norm: 1
validation:
  eval_bleu: true
checkpoint:
  best_checkpoint_metric: bleu
  no_epoch_checkpoints: true
