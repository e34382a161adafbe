#!/bin/sh
# Trains one model from English into German and Russian, and scores both.
#
#     multilingual.sh MULTI30K TATOEBA [flags of train]
#
# MULTI30K has train, valid and test text, such as train.en and train.de. TATOEBA is the name of two
# files, TATOEBA.en and TATOEBA.ru.
set -eu
export MULTI30K="${1:?give a folder with Multi30k in .en and .de}"
tatoeba=${2:?give the name of the Tatoeba files, without .en and .ru}
shift 2

"$(dirname "$0")/split_tatoeba.sh" "$tatoeba"
pipetrain train --config "$(dirname "$0")/multilingual.yaml" "$@"
pipetrain evaluate "$MULTI30K" --path checkpoints/multilingual -t de
pipetrain evaluate data/tatoeba --path checkpoints/multilingual -t ru
