#!/bin/sh
# Installs fairseq 0.12.2, fairscale and torchgpipe from PyPI into a virtual environment of their own.
# Needs Python 3.11 and a C++ compiler.
#
#   benchmarks/peer/install.sh FOLDER
#   FOLDER/bin/python benchmarks/peer/launch.py train --help
set -eu

folder=${1:?usage: install.sh FOLDER}
"${PYTHON:-python3}" -m venv "$folder"
pip="$folder/bin/pip"

# Newer releases of pip refuse the metadata of omegaconf 2.0.6.
"$pip" install 'pip<24.1' wheel
"$pip" install torch==2.13.0 numpy hydra-core==1.0.7 omegaconf==2.0.6 regex bitarray tqdm cffi \
    sacrebleu sacremoses subword-nmt sentencepiece
# fairseq's own requirements would bring torchaudio, and another torch with it.
"$pip" install --no-deps fairseq==0.12.2
"$pip" install --no-deps --no-build-isolation fairscale==0.4.13 torchgpipe==0.0.7
