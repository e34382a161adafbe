"""The keys for text, tokenisers and batches."""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

from dataclasses import dataclass

from pipetrain.schema.generation import MAX_BEAM
from pipetrain.schema.option import Tag, option


@dataclass
class DataConfig:
    """Data"""

    path: str | None = option(
        None, "DATA: a folder of raw text or of prepared data", Tag.PATH | Tag.INFERENCE, flags=[]
    )
    corpora: list[dict] | None = option(
        None, "several corpora to mix, in the place of DATA", Tag.PATH, flags=[]
    )
    corpus: str | None = option(
        None,
        "a known corpus to prepare in DATA on first use",
        choices=["synthetic", "multi30k", "iwslt14"],
    )
    archive: str | None = option(
        None, "a local copy of that corpus", Tag.PATH | Tag.PREPARE, flags=["--from"]
    )
    source_lang: str | None = option(
        None, "source language", Tag.TEXT, flags=["-s", "--source-lang"]
    )
    target_lang: str | None = option(
        None, "target language", Tag.TEXT, flags=["-t", "--target-lang"]
    )
    columns: list[str] | None = option(
        None,
        "a table's source and target, by name or by number from 1",
        Tag.PREPARE | Tag.INFERENCE,
    )
    preference: str | None = option(
        None,
        "learn to prefer each target to a rejected translation, from train.rejected.LANG or a "
        "column `rejected`",
        Tag.PREPARE,
        choices=["cpo", "dpo"],
    )
    filter_model: str | None = option(
        None,
        "in prepare, keep the training pairs that this model finds likeliest for each token",
        Tag.PATH | Tag.PREPARE | Tag.NOT_INHERITED,
    )
    keep: float | None = option(
        None,
        "the share of the training pairs that --filter-model keeps",
        Tag.PREPARE | Tag.NOT_INHERITED,
        above=0,
        high=1,
    )
    both_directions: bool = option(False, "also learn each pair the other way round")
    both_directions_epochs: int | None = option(
        None, "learn both directions for so many epochs, and then only the forward one", low=1
    )
    teacher: str | None = option(
        None,
        "train on this model's translations of the sources; A:B for an ensemble",
        Tag.PATH,
    )
    monolingual: list[str] | None = option(
        None, "files of more source text for --teacher to translate", Tag.PATH
    )
    teacher_beam: int | None = option(
        None, "the teacher's --beam; its own by default", low=1, high=MAX_BEAM
    )
    teacher_quantize: str | None = option(
        None, "the teacher's --quantize; its own by default", choices=["none", "int8", "nf4"]
    )
    bpe: str | None = option(
        None,
        "subword method; sentencepiece for raw text, none for a fairseq folder",
        Tag.TEXT,
        choices=["sentencepiece", "subword_nmt", "none"],
    )
    bpe_codes: str | None = option(
        None, "merges for --bpe subword_nmt", Tag.PATH | Tag.TOKENIZER_FILE | Tag.TEXT
    )
    sentencepiece_model: str | None = option(
        None, "a sentencepiece model to use, not to learn", Tag.PATH | Tag.TOKENIZER_FILE | Tag.TEXT
    )
    user_defined_symbols: list[str] | None = option(
        None, "symbols that a new vocabulary never splits, such as <sep>", Tag.PREPARE
    )
    tokenizer: str | None = option(
        None,
        "tokenise words before subwords",
        Tag.TEXT,
        choices=["moses"],
        synonyms={"space": "none"},
    )
    vocab_size: int = option(8000, "size of the joint sentencepiece vocabulary", Tag.PREPARE, low=8)
    joined_dictionary: bool = option(False, "one dictionary for both languages", Tag.PREPARE)
    source_prefix: str | None = option(
        None, "text to put before each source, as T5 needs", Tag.MAY_BE_EMPTY | Tag.INFERENCE
    )
    prompt: str | None = option(
        None,
        "a decoder-only model's instruction, with {source}, {source_lang} and {target_lang}",
        Tag.INFERENCE,
    )
    lang_codes: list[str] | None = option(
        None,
        "a multilingual model's names for the languages, such as de=deu_Latn",
        Tag.INFERENCE | Tag.PREPARE,
    )
    add_tokens: list[str] | None = option(
        None,
        "tokens to add to the vocabulary of --finetune-from-model; none adds not even the "
        "characters that it lacks",
    )
    new_subwords: int = option(
        0, "the most subwords to learn from the training text for --finetune-from-model", low=0
    )
    trim_vocabulary: bool = option(
        False, "drop the subwords of --finetune-from-model that the training text does not use"
    )
    truncate_source: bool = option(
        False, "cut sources to --max-source-positions, and keep them", Tag.BATCHING | Tag.TOLERATED
    )
    train_subset: str = option("train", "the split to train on", Tag.TOLERATED)
    valid_subset: str = option(
        "valid", "the split to validate on, or several, as in valid,valid1", Tag.TOLERATED
    )
    skip_invalid_size_inputs_valid_test: bool = option(
        False,
        "leave over-long validation and test pairs out of every score",
        Tag.BLEU | Tag.TOLERATED,
    )
    upsample_primary: int = option(
        -1,
        "how many times an epoch shows train, beside train1 and further shards",
        Tag.TOLERATED,
        low=-1,
    )
    sampling_temperature: float = option(
        1.0, "the corpora's shares are raised to 1/T, so a higher T evens them out", above=0
    )
    augment_case: float = option(
        0.0,
        "the share of training pairs that are shown in upper or lower case",
        Tag.PREPARE | Tag.BATCHING,
        low=0,
        high=1,
    )
    subword_dropout: float = option(
        0.0,
        "BPE-dropout: the chance that a merge is skipped in a training pair",
        Tag.BATCHING,
        low=0,
        high=1,
    )
    max_tokens: int | None = option(
        None,
        "padded tokens per batch; 4096 unless --batch-size is given",
        Tag.BATCHING | Tag.INFERENCE,
        low=1,
    )
    batch_size: int | None = option(
        None,
        "sentences per batch",
        Tag.BATCHING | Tag.INFERENCE,
        flags=["--batch-size", "--max-sentences"],
        low=1,
    )
    required_batch_size_multiple: int = option(
        8, "cut batches to a multiple of this", Tag.BATCHING | Tag.TOLERATED, low=1
    )
    max_tokens_valid: int | None = option(None, "--max-tokens for validation", low=1)
    batch_size_valid: int | None = option(
        None,
        "--batch-size for validation",
        flags=["--batch-size-valid", "--max-sentences-valid"],
        low=1,
    )

    @property
    def valid_subsets(self) -> list[str]:
        """Return the names in `valid_subset`, each once."""
        return list(dict.fromkeys(name.strip() for name in self.valid_subset.split(",")))
