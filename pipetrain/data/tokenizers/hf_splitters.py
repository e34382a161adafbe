"""Reads the subword model of a tokenizer of `transformers`, for subword dropout."""

import json
from functools import lru_cache
from typing import Any

from pipetrain.data.tokenizers.added_tokens import sentencepiece_processors
from pipetrain.data.tokenizers.hf_library import TARGET, token_list
from pipetrain.data.tokenizers.splitters import (
    MergeSplitter,
    Splitter,
    UnigramSplitter,
    sentencepiece_splitter,
)


@lru_cache(maxsize=2)
def library_splitter(library: Any, side: int, size: int) -> Splitter | None:
    """Return the splitter for `size` ids of a tokenizer of `transformers`, if it has subwords."""
    tokens = token_list(library, side, size)
    if processors := sentencepiece_processors(library):
        processor = processors[-1 if side == TARGET else 0]
        return sentencepiece_splitter(processor.serialized_model_proto(), tokens)
    if not hasattr(library, "backend_tokenizer"):
        return None
    state = json.loads(library.backend_tokenizer.to_str())
    model, added = state["model"], {token["content"] for token in state["added_tokens"]}
    tokens = [None if token in added else token for token in tokens]
    if model["type"] == "Unigram":
        scores = {piece: score for piece, score in model["vocab"] if piece not in added}
        return UnigramSplitter(tokens, scores)
    has_marks = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or has_marks:
        return None
    return MergeSplitter(tokens, {tuple(pair): rank for rank, pair in enumerate(model["merges"])})
