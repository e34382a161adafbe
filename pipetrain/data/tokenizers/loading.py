"""Reads a stored tokenizer of any kind."""

from collections.abc import Mapping

from pipetrain.data.tokenizers import decoder_only
from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.pretrained import MANIFEST, PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    """Return the tokenizer whose `to_files`, in this or an earlier release, gave these files."""
    if decoder_only.MANIFEST in files:
        return decoder_only.DecoderOnlyTokenizer.from_files(files)
    return (PretrainedTokenizer if MANIFEST in files else SubwordTokenizer).from_files(files)
