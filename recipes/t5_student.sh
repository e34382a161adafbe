#!/bin/sh
# Distils the model of t5_multi30k.sh, which must have run in this folder, into a student with a
# thirteenth of its weights.
#
#     t5_student.sh TEXT [flags of train]
#
# TEXT is that of t5_multi30k.sh.
set -eu
text=${1:?give a folder with train, valid and test text in .en and .de}
shift

# Multi30k has no more English text, so a de-en model samples a paraphrase of each source.
mkdir -p data
pipetrain train "$text" -s de -t en --augment-case 0 --save-dir checkpoints/t5_student_reverse "$@"
pipetrain translate --path checkpoints/t5_student_reverse --input "$text/train.de" \
  --output data/paraphrases.en --sampling --sampling-topk 10 --beam 1

pipetrain train "$text" -s en -t de --config student.yaml --save-dir checkpoints/t5_student_taught \
  --teacher checkpoints/t5_multi30k --teacher-quantize int8 --monolingual data/paraphrases.en "$@"
pipetrain train "$text" -s en -t de --config student.yaml --save-dir checkpoints/t5_student \
  --finetune-from-model checkpoints/t5_student_taught --lr 2e-3 --warmup-updates 30 --max-epoch 2 "$@"
pipetrain evaluate "$text" --path checkpoints/t5_student --split valid,test
