# The usual way to train a translation transformer.
lr_scheduler: inverse_sqrt
adam_betas: [0.9, 0.98]
label_smoothing: 0.1
