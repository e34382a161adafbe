"""Encodes a prompt so that only its template, and never a user's text, gives control tokens."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pipetrain.errors import UserError

# Qwen has such tokens, and does not mark them as special.
_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|</?think>")


class ControlledEncoder:
    """Runs a tokenizer's own steps, but knows each control token only by a secret alias.

    A template and a message are encoded as one text, as in transformers, so tokens merge across
    their border in the same way. `protect` puts the aliases into the template's part.
    """

    def __init__(self, library: Any, template: str, rows: int, ends: Collection[int]) -> None:
        """`rows` is the size of the model's embedding, and `ends` has its end tokens."""
        self._backend = backend = library.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.special = {index for index, token in added.items() if token.special} | set(ends)
        self.controls = {
            token.content: index
            for index, token in added.items()
            if index in self.special or is_control(token.content, template)
        }
        """The id of each token that steers the model, and stands for no text."""
        self._control_ids = frozenset([*self.controls.values(), *ends])
        self._rows, self._secret = rows, secrets.token_hex(8)
        unknown = getattr(backend.model, "unk_token", None)
        self.unknown: int | None = backend.token_to_id(unknown) if unknown else None
        if (size := backend.get_vocab_size(with_added_tokens=False)) > rows:
            raise UserError(
                f"the model's tokeniser has {size:,} tokens, but its embedding has {rows:,} rows. "
                "Save the tokeniser that it was trained with into its folder."
            )

        self._aliased = type(backend)(backend.model)
        self._aliased.normalizer = backend.normalizer
        self._aliased.pre_tokenizer = backend.pre_tokenizer
        renamed = {
            index: _rename(token, self._alias(token.content))
            for index, token in sorted(added.items())
            if index < rows
        }
        self._aliased.add_tokens(list(renamed.values()))
        # The subword model may have a control token among its own pieces.
        self._real_ids = {
            index: self._spell(text)
            for text, index in self.controls.items()
            if index != self.unknown and backend.model.token_to_id(text) is not None
        }
        self._real_ids |= {
            self._aliased.token_to_id(token.content): [index] for index, token in renamed.items()
        }

    def protect(self, template_text: str) -> str:
        """Return a template's text in the form in which `encode` finds its control tokens."""
        found = sorted((text for text in self.controls if text in template_text), key=len)
        if rowless := [text for text in found if self.controls[text] >= self._rows]:
            raise UserError(
                f"the model's chat template has the token {rowless[0]}, but its embedding has no "
                "row for it. Correct or remove the template in a copy of the model."
            )
        if not found:
            return template_text
        pattern = "|".join(map(re.escape, reversed(found)))
        aliased = re.sub(pattern, lambda match: self._alias(match[0]), template_text)
        return self._restore_unmatched(aliased, {self._alias(text): text for text in found})

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with nothing added around it."""
        ids, real = self._aliased.encode(text, add_special_tokens=False).ids, self._real_ids
        return [token for index in ids for token in real.get(index, (index,))]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids. Control tokens and rows without a token give none."""
        kept = [index for index in ids if index not in self._control_ids]
        return self._backend.decode(kept, skip_special_tokens=False)

    def _alias(self, text: str) -> str:
        return f"<{self._secret}{self.controls[text]}>" if text in self.controls else text

    def _restore_unmatched(self, text: str, originals: Mapping[str, str]) -> str:
        """Undo each alias that is not a token where it stands, as some are only after a space."""
        encoded = self._aliased.encode(text, add_special_tokens=False)

        def restore(match: re.Match[str]) -> str:
            position = encoded.char_to_token(match.start() + 1)
            alias_id = self._aliased.token_to_id(match[0])
            is_token = position is not None and encoded.ids[position] == alias_id
            return match[0] if is_token else originals[match[0]]

        return re.sub("|".join(originals), restore, text)

    def _spell(self, text: str) -> list[int]:
        """Return the ids of a token's characters."""
        return [piece.id for letter in text for piece in self._backend.model.tokenize(letter)]


def is_control(token: str, template: str) -> bool:
    """Return whether an added token that is not marked as special steers the model even so."""
    is_markup = token.startswith(("<", "[")) and token.endswith((">", "]"))
    return bool(_CONTROL.fullmatch(token)) or (is_markup and token in template)


def _rename(token: Any, content: str) -> Any:
    """Return an added token that is matched as `token` is, but by other text."""
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return type(token)(content, **{flag: getattr(token, flag) for flag in flags})
