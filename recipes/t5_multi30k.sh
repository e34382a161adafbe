#!/bin/sh
# Fine-tunes t5-small from English to German in two stages, on two CPU cores.
#
#     t5_multi30k.sh TEXT [flags of train]
#
# TEXT has Multi30k's train, valid and test text, such as train.en and train.de. An epoch is 454
# updates. Add --bf16 where the processor has bf16 units, and --max-update 100 for a quick run.
# For LoRA, add --lora-rank 16 --lr 2e-3.
set -eu
text=${1:?give a folder with train, valid and test text in .en and .de}
shift

pipetrain train "$text" -s en -t de --finetune-from-model hf://google-t5/t5-small --cpu \
  --pipeline-balance 11,5 --pipeline-chunks 4 --batch-size 64 --max-update 454 \
  --lr 5e-4 --lr-scheduler polynomial_decay --warmup-updates 10 --clip-norm 1 \
  --adam-betas 0.9,0.999 --label-smoothing 0 --bf16=false --eval-bleu=false --validate-first=false \
  --add-tokens none --beam 4 --save-dir checkpoints/t5_multi30k "$@"
pipetrain evaluate "$text" --path checkpoints/t5_multi30k --split test --cpu
