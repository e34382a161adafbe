#!/bin/sh
# Divides TATOEBA.en and TATOEBA.ru into train, valid and test text in data/tatoeba.
#
#     split_tatoeba.sh TATOEBA
#
# Tatoeba has several translations of a sentence, and near twins of it on the next lines. Holding
# out runs of 20 lines keeps most of those out of the training text.
set -eu
mkdir -p data/tatoeba
for lang in en ru; do
  awk -v lang="$lang" '{
    run = int((NR - 1) / 20) % 20
    print > ("data/tatoeba/" (run == 5 ? "valid" : run == 15 ? "test" : "train") "." lang)
  }' < "$1.$lang"
done
