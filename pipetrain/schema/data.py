"""The keys for text, tokenisers and batches."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass

from pipetrain.schema.option import option


@dataclass
class DataConfig:
    """Data"""

    path: str | None = option(None, "DATA: a folder of raw text or of prepared data")
    corpora: list[dict] | None = option(None, "several corpora to mix, in the place of DATA")
    corpus: str | None = option(
        None,
        "a known corpus to prepare in DATA on first use",
        choices=["synthetic", "multi30k", "iwslt14"],
    )
    archive: str | None = option(None, "a local copy of that corpus", flags=["--from"])
    source_lang: str | None = option(None, "source language", flags=["-s", "--source-lang"])
    target_lang: str | None = option(None, "target language", flags=["-t", "--target-lang"])
    columns: list[str] | None = option(
        None, "a table's source and target, by name or by number from 1"
    )
    bpe: str | None = option(
        None,
        "subword method; sentencepiece for raw text, none for a fairseq folder",
        choices=["sentencepiece", "subword_nmt", "none"],
    )
    bpe_codes: str | None = option(None, "merges for --bpe subword_nmt")
    sentencepiece_model: str | None = option(None, "a sentencepiece model to use, not to learn")
    user_defined_symbols: list[str] | None = option(
        None, "symbols that a new vocabulary never splits, such as <sep>"
    )
    tokenizer: str | None = option(None, "tokenise words before subwords", choices=["moses"])
    vocab_size: int = option(8000, "size of the joint sentencepiece vocabulary", low=8)
    joined_dictionary: bool = option(False, "one dictionary for both languages")
    source_prefix: str | None = option(None, "text to put before each source, as T5 needs")
    lang_codes: list[str] | None = option(
        None, "a multilingual model's names for the languages, such as de=deu_Latn"
    )
    add_tokens: list[str] | None = option(
        None,
        "tokens to add to the vocabulary of --finetune-from-model; none adds not even the "
        "characters that it lacks",
    )
    truncate_source: bool = option(False, "cut sources to --max-source-positions, and keep them")
    train_subset: str = option("train", "the split to train on")
    valid_subset: str = option("valid", "the split to validate on, or several, as in valid,valid1")
    skip_invalid_size_inputs_valid_test: bool = option(
        False, "leave over-long validation and test pairs out of every score"
    )
    upsample_primary: int = option(
        -1, "how many times an epoch shows train, beside train1 and further shards", low=-1
    )
    sampling_temperature: float = option(
        1.0, "the corpora's shares are raised to 1/T, so a higher T evens them out", above=0
    )
    max_tokens: int | None = option(
        None, "padded tokens per batch; 4096 unless --batch-size is given", low=1
    )
    batch_size: int | None = option(
        None, "sentences per batch", flags=["--batch-size", "--max-sentences"], low=1
    )
    required_batch_size_multiple: int = option(8, "cut batches to a multiple of this", low=1)
    max_tokens_valid: int | None = option(None, "--max-tokens for validation", low=1)
    batch_size_valid: int | None = option(
        None,
        "--batch-size for validation",
        flags=["--batch-size-valid", "--max-sentences-valid"],
        low=1,
    )

    @property
    def valid_subsets(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.valid_subset.split(",")))
