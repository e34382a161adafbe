#!/bin/sh
# Teaches t5-small to write Russian, which its vocabulary cannot spell, in minutes on a CPU.
#
#     t5_russian.sh TATOEBA [flags of train]
#
# TATOEBA is the name of two files, TATOEBA.en and TATOEBA.ru. Add --new-subwords 0 to compare with
# added letters alone.
set -eu
tatoeba=${1:?give the name of the Tatoeba files, without .en and .ru}
shift

"$(dirname "$0")/split_tatoeba.sh" "$tatoeba"
pipetrain train data/tatoeba -s en -t ru --finetune-from-model hf://google-t5/t5-small \
  --new-subwords 1500 --trim-vocabulary --max-update 450 --disable-validation \
  --save-dir checkpoints/t5_russian "$@"
pipetrain evaluate data/tatoeba --path checkpoints/t5_russian --split valid,test
