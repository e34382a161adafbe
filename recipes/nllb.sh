#!/bin/sh
# Fine-tunes NLLB-200 3.3B on four GPUs of 24 GB, and exports it. It has not been run.
#
#     nllb.sh TEXT SOURCE TARGET [flags of train]
#
# TEXT has train and valid text in the two languages, such as train.en and train.de.
set -eu
text=${1:?give a folder of text} source=${2:?give its source language} target=${3:?give its target}
shift 3

pipetrain train "$text" -s "$source" -t "$target" --finetune-from-model hf://facebook/nllb-200-3.3B \
  --pipeline-devices 0,1,2,3 --bf16 --max-tokens 2048 --update-freq 4 --max-update 5000 \
  --max-source-positions 256 --max-target-positions 256 \
  --lr 5e-5 --lr-scheduler inverse_sqrt --warmup-updates 200 --adam-betas 0.9,0.98 --clip-norm 1 \
  --label-smoothing 0.1 --save-interval-updates 500 --keep-interval-updates 1 --patience 3 \
  --eval-bleu=false --save-dir checkpoints/nllb "$@"
pipetrain export --path checkpoints/nllb --format huggingface --output nllb-tuned
