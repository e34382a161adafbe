"""Converting our tokenizer to one of the `tokenizers` library, which has a single token list.

The list starts with the target's dictionary, so that a translation has our ids. After it come the
symbols of the source alone, and those through which merges pass but which no dictionary has.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pipetrain.data.tokenizers.dictionary import EOS, SPECIALS, UNK
from pipetrain.data.tokenizers.pieces import pieces_of_type
from pipetrain.data.tokenizers.segmenter import Segmenter
from pipetrain.data.tokenizers.subwords import SubwordTokenizer
from pipetrain.interop.exports.model import as_json, unique_tokens, unsupported_error
from pipetrain.system.extras import import_extra

_SPACE = "▁"
_WORD_END = "</w>"
_Merges = list[tuple[str, str]]


class ConvertedTokenizer(NamedTuple):
    """Holds the converted tokenizer's files, and our source and target id for each of its tokens.

    Where a dictionary lacks the token, the id is that of the unknown token.
    """

    files: dict[str, bytes]
    source_rows: list[int]
    target_rows: list[int]


def convert_tokenizer(ours: SubwordTokenizer, longest: int) -> ConvertedTokenizer:
    """Convert a tokenizer that pipetrain learned. `longest` is the model's limit on a source."""
    library, segmenter = import_extra("tokenizers", "huggingface"), ours.segmenter
    spell: Callable[[str], str] = _with_word_end if segmenter.bpe == "subword_nmt" else str
    source, target = (
        unique_tokens([*SPECIALS, *map(spell, dictionary.symbols[len(SPECIALS) :])])
        for dictionary in (ours.source_dictionary, ours.target_dictionary)
    )
    merges = _merges(segmenter)
    merge_tokens = (token for left, right in merges for token in (left, right, left + right))
    ids = {token: i for i, token in enumerate(dict.fromkeys([*target, *source, *merge_tokens]))}

    theirs = _build_tokenizer(library, segmenter, ids, merges)
    theirs.add_special_tokens(list(SPECIALS))
    end = SPECIALS[EOS]
    theirs.post_processor = library.processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, EOS)]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIALS, strict=True)),
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": longest,
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
    }
    files = {"tokenizer.json": theirs.to_str().encode(), "tokenizer_config.json": as_json(settings)}
    rows = ({token: row for row, token in enumerate(side)} for side in (source, target))
    source_rows, target_rows = ([row_of.get(token, UNK) for token in ids] for row_of in rows)
    return ConvertedTokenizer(files, source_rows, target_rows)


def _build_tokenizer(
    library: Any, segmenter: Segmenter, ids: dict[str, int], merges: _Merges
) -> Any:
    """Build a `tokenizers.Tokenizer` that normalises, splits and joins as the segmenter does."""
    normalizers, splitters, unknown = library.normalizers, library.pre_tokenizers, SPECIALS[UNK]
    steps = [normalizers.Lowercase()] if segmenter.lowercase else []
    if segmenter.is_lossless:
        breaks, ends = r"[\n-\r\x1c-\x1e\x{85}\x{2028}\x{2029}]", r"\A\s+\z|\A[ \t]+|[ \t]+\z"
        steps += [normalizers.Replace(library.Regex(breaks), " ")]
        steps += [normalizers.Replace(library.Regex(ends), "")]
    else:  # Python counts four more characters as white space.
        steps += [normalizers.Replace(library.Regex(r"[\s\x1c-\x1f]+"), " "), normalizers.Strip()]
    splitter = splitters.WhitespaceSplit()
    if segmenter.bpe == "sentencepiece":
        steps += [normalizers.NFC(), normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        added = sorted(pieces_of_type(segmenter.model, "USER_DEFINED"), key=len, reverse=True)
        pattern = "|".join(map(re.escape, added))
        splitter = splitters.Split(library.Regex(pattern), "isolated") if added else None
        model = library.models.BPE(
            ids,
            merges,
            unk_token=unknown,
            fuse_unk=True,
            byte_fallback=segmenter.is_lossless,
            ignore_merges=bool(added),
        )
        decoders = library.decoders
        joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        decoder = decoders.Sequence([*joining, decoders.Strip(" ", 1)])
    elif segmenter.bpe == "subword_nmt":
        model = library.models.BPE(ids, merges, unk_token=unknown, end_of_word_suffix=_WORD_END)
        decoder = library.decoders.BPEDecoder(_WORD_END)
    else:
        model, decoder = library.models.WordLevel(ids, unknown), None
    theirs = library.Tokenizer(model)
    theirs.normalizer, theirs.pre_tokenizer = normalizers.Sequence(steps), splitter
    theirs.decoder = decoder
    return theirs


def _with_word_end(symbol: str) -> str:
    """Respell a subword-nmt symbol as its merges do, with a mark where a word ends."""
    return symbol[:-2] if symbol.endswith("@@") and len(symbol) > 2 else symbol + _WORD_END


def _merges(segmenter: Segmenter) -> _Merges:
    """Return the BPE merges in order of priority, or raise if they cannot be exported."""
    if segmenter.bpe == "none":
        return []
    if segmenter.is_foreign:
        what = "the sentencepiece model was learned elsewhere, and has rules of its own"
        raise unsupported_error("transformers", what, "Use --format ctranslate2 or fairseq.")
    if segmenter.bpe == "sentencepiece":
        # sentencepiece joins any two neighbours that make a piece, in the order of its pieces.
        pieces = dict.fromkeys(pieces_of_type(segmenter.model, "NORMAL"))
        cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        return [(left, right) for left, right in cuts if left in pieces and right in pieces]
    version, *lines = segmenter.model.decode().removesuffix("\n").split("\n")
    if version != "#version: 0.2" or segmenter.whole_words:
        lacking = "--add-tokens" if segmenter.whole_words else "merges older than version 0.2"
        what = f"its tokenizers have no subword-nmt with {lacking}"
        raise unsupported_error("transformers", what, "Use --format ctranslate2 or fairseq.")
    return list(dict.fromkeys(line.partition(" ")[::2] for line in lines))
