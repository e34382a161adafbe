"""The part of a decoder-only model's prompt that is the same for every source, as text and ids."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from pipetrain.data.tokenizers.chat_template import PLACEHOLDER, Turn
from pipetrain.data.tokenizers.control_tokens import ControlledEncoder
from pipetrain.errors import UserError

# Sources with each kind of first and last character, which may merge with what is beside them.
_PROBES = (
    *("a", "the", "s", "The", "E", "1", "犬", "ä", "Да", " a ", "  a  ", "\na\n", "\ta\t"),
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~„“…。",
)


class PromptFrame:
    """Puts a source into the instruction, and the instruction into the chat template."""

    def __init__(
        self,
        encoder: ControlledEncoder,
        first_ids: Sequence[int],
        turn: Turn,
        instruction: tuple[str, str],
    ) -> None:
        """`instruction` is the text before and after the source. `first_ids` precede all text."""
        self._encoder, self._first_ids, self._turn = encoder, list(first_ids), turn
        self._instruction = instruction
        protected = encoder.protect(turn.head + PLACEHOLDER + turn.tail)
        self._head, _, self._tail = protected.partition(PLACEHOLDER)
        probes = [self._encode_whole(probe) for probe in _PROBES]
        self.probed_ids = {index for ids in probes for index in ids}
        """The ids on which `before` and `after` depend."""
        self.before = common_start(probes)
        """The ids with which every prompt begins."""
        self.after = common_start(ids[len(self.before) :][::-1] for ids in probes)[::-1]
        """The ids with which every prompt ends."""
        if not (self.before or self.after):
            raise UserError(
                "this model has no chat template and no first token, so --prompt needs some text "
                "of its own, as in '{source_lang}: {source}\\n{target_lang}:'."
            )
        empty = encoder.decode(self._encode_whole(PLACEHOLDER))
        self._decoded_head, _, self._decoded_tail = empty.partition(PLACEHOLDER)

    def encode(self, line: str) -> list[int]:
        """Return the prompt's ids. Only a blank line has none between `before` and `after`."""
        if not line.strip():
            return [*self.before, *self.after]
        ids = self._encode_whole(line)
        if len(ids) > len(self.before) + len(self.after):
            return ids
        return [*self.before, *self._encoder.encode(line), *self.after]

    def holds(self, ids: Sequence[int]) -> bool:
        """Return whether the ids begin and end as this frame's prompts do."""
        start, end = ids[: len(self.before)], ids[len(ids) - len(self.after) :]
        return (tuple(start), tuple(end)) == (self.before, self.after)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the source that a prompt holds, even if that was cut short."""
        text = self._encoder.decode(ids).removeprefix(self._decoded_head)
        if text.endswith(self._decoded_tail):
            return text.removesuffix(self._decoded_tail)
        return text.removesuffix(self._encoder.decode(self.after))

    def _encode_whole(self, line: str) -> list[int]:
        message = self._turn.trim(line.join(self._instruction))
        return self._first_ids + self._encoder.encode(self._head + message + self._tail)


def common_start(rows: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """Return the ids with which all rows begin."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return tuple(column[0] for column in columns)
