"""Reads a stored tokenizer of either kind."""

from collections.abc import Mapping

from pipetrain.data.tokenizers.interface import Tokenizer
from pipetrain.data.tokenizers.pretrained import MANIFEST, PretrainedTokenizer
from pipetrain.data.tokenizers.subwords import SubwordTokenizer


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    """Return the tokenizer whose `to_files`, in this or an earlier release, gave these files."""
    return (PretrainedTokenizer if MANIFEST in files else SubwordTokenizer).from_files(files)
