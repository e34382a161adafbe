"""What fine-tuning adds to a decoder-only model's tokenizer, which is written into its files."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from pipetrain.data.tokenizers.added_tokens import Additions, add_tokens
from pipetrain.data.tokenizers.control_tokens import is_control
from pipetrain.data.tokenizers.hf_files import resized_config, with_tokenizer_json
from pipetrain.data.tokenizers.hf_library import SOURCE, open_tokenizer_files, token_ids
from pipetrain.data.tokenizers.interface import TrainingText
from pipetrain.data.tokenizers.new_subwords import learn_subwords
from pipetrain.data.tokenizers.spelling import library_speller
from pipetrain.errors import UserError

if TYPE_CHECKING:
    from pipetrain.data.tokenizers.decoder_only import DecoderOnlyTokenizer

Decoder = TypeVar("Decoder", bound="DecoderOnlyTokenizer")


def add_requested_tokens(tokenizer: Decoder, tokens: Sequence[str]) -> Decoder:
    """Add the tokens of --add-tokens that the model has no row for."""
    ids, rows = token_ids(tokenizer.library, SOURCE), tokenizer.model.source_rows
    if not (new := [token for token in tokens if ids.get(token, rows) >= rows]):
        return tokenizer
    for token in new:
        if token in tokenizer.control_tokens or is_control(token, tokenizer.template or ""):
            raise UserError(
                f"--add-tokens has {token}, which is spelled as the tokens that steer a chat "
                "model, and no text ever gives those. Choose another spelling, such as <formal>."
            )
    return _extended(tokenizer, Additions(tuple(new)))


def add_new_subwords(tokenizer: Decoder, texts: Sequence[TrainingText], count: int) -> Decoder:
    """Add up to `count` subwords of the texts. The prompts keep their ids."""
    if not count:
        return tokenizer
    directed = [tokenizer.with_languages(*direction) for direction in tokenizer.directions]
    prompts = [
        text for one in directed for text in (one.turn.head, *one.instruction, one.turn.tail)
    ]
    speller = library_speller(tokenizer.library, (), tokenizer.new_subwords)
    if not (subwords := tuple(learn_subwords(speller, texts, count, prompts))):
        return tokenizer
    additions = Additions(tuple(subword.text for subword in subwords), subwords=subwords)
    return replace(_extended(tokenizer, additions), new_subwords=tokenizer.new_subwords + subwords)


def _extended(tokenizer: Decoder, additions: Additions) -> Decoder:
    """Return a copy whose files have the additions, and whose model has a row for each."""
    library = open_tokenizer_files(dict(tokenizer.files))
    add_tokens(library, additions)
    backend = library.backend_tokenizer
    files = with_tokenizer_json(dict(tokenizer.files), library, json.loads(backend.to_str()))
    rows = max(tokenizer.model.source_rows, max(map(backend.token_to_id, additions.tokens)) + 1)
    files["config.json"] = resized_config(files["config.json"], rows, rows)
    model = replace(tokenizer.model, source_rows=rows, target_rows=rows)
    extended = replace(tokenizer, files=tuple(files.items()), model=model)
    return extended.from_files(extended.to_files())  # In the order that a resumed run has them.
