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

pipetrain train "$text" -s en -t de --config student.yaml --save-dir checkpoints/t5_student \
  --teacher checkpoints/t5_multi30k --teacher-quantize int8 "$@"
pipetrain evaluate "$text" --path checkpoints/t5_student --split valid,test
