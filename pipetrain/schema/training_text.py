"""What the key `generation.training_text` holds: facts about the text that a model learned from."""

from dataclasses import dataclass, field

from pipetrain.errors import UserError
from pipetrain.schema.json_values import changed_fields_as_json, parse_fields

_KINDS = ("sentences", "paragraphs", "summaries")


@dataclass(frozen=True)
class TextFacts:
    """What a run measured of its training text. Decoding treats new text accordingly."""

    kind: str = "sentences"
    """The targets translate sentences or paragraphs, or are summaries of their sources."""
    sentences: int = 1
    """The most sentences that a source commonly has."""
    longest: int = 0
    """The longest source, in tokens; 0 if the model may know longer ones."""
    rewrites_numbers: bool = False
    """Sources without letters are common, and differ from their targets."""
    copies_markup: bool = False
    """Tags or placeholders are common in the sources, and their targets have them too."""
    control_symbols: list[str] = field(default_factory=list)
    """Symbols that look like markup, and that sources have but their targets lack."""
    set_length_limit: bool = False
    """The run's max_len_a and max_len_b were measured, and not chosen by the user."""
    validates_as_fairseq: bool = False
    """Validation decodes each source whole, as it is."""

    def to_json(self) -> str:
        """Return the value for `generation.training_text`, which leaves out the defaults."""
        return changed_fields_as_json(self, TextFacts(kind=""))

    def _is_valid(self) -> bool:
        symbols = self.control_symbols
        return self.kind in _KINDS and all(isinstance(symbol, str) and symbol for symbol in symbols)

    @staticmethod
    def parse(text: str | None) -> "TextFacts | None":
        """Read what `to_json` wrote. None stands for training text that was never measured."""
        if text is None:
            return None
        if facts := parse_fields(text, TextFacts(), TextFacts._is_valid):
            return facts
        raise UserError(
            f"generation.training_text is {text}, which pipetrain did not write. Leave the key "
            "out: a new run sets it."
        )
