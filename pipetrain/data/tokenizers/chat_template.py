"""Renders a model's chat template once, to find the text that stands around every message."""

from datetime import datetime
from typing import Any, NamedTuple

from pipetrain.data.tokenizers.interface import Direction
from pipetrain.errors import UserError

TEMPLATE_DATE = datetime(2024, 7, 26)
"""The day that templates are told, so that a prompt never changes. Llama 3 falls back on it too."""
PLACEHOLDER = "Pipetrain0Placeholder"
_MACRO = "{% macro strftime_now(format) %}"
_PADDING = "\x1f"  # Jinja's `trim` removes it as a space, and no template has one of its own.


class Turn(NamedTuple):
    """What a template makes of one user message, up to the point where the model answers."""

    head: str = ""
    tail: str = ""
    trims_start: bool = False
    trims_end: bool = False

    def trim(self, message: str) -> str:
        """Return the message without the spaces that the template would remove."""
        message = message.lstrip() if self.trims_start else message
        return message.rstrip() if self.trims_end else message


def takes_language_codes(template: str | None) -> bool:
    """Return whether the template writes its own instruction, as TranslateGemma's does."""
    return "source_lang_code" in (template or "")


def pin_date(template: str) -> str:
    """Return a template for which it is always `TEMPLATE_DATE`, through a macro in front of it."""
    if "strftime_now" not in template or template.startswith(_MACRO):
        return template
    codes = {f"%{code}": TEMPLATE_DATE.strftime(f"%{code}") for code in "aAbBdeFHIjmMpSTyY"}
    codes |= {"%-d": str(TEMPLATE_DATE.day), "%-m": str(TEMPLATE_DATE.month)}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in codes.items())
    return _MACRO + "{{ format" + filters + " }}{% endmacro %}\n" + template


def render_turn(library: Any, template: str, codes: Direction) -> Turn:
    """Return what stands around a user's message. Only some templates read the `codes`."""
    try:
        message = _user_message(template, _PADDING + PLACEHOLDER + _PADDING, codes)
        head, *tails = _render(library, template, [message]).split(PLACEHOLDER)
    except Exception as error:  # A template is a program, and may fail in any way.
        reason = str(error).strip().partition("\n")[0]
        if takes_language_codes(template):
            raise UserError(
                f"the model's chat template refuses the languages {' and '.join(codes)}: {reason}"
                "\n  Give a code that it knows, as in --lang-codes de=de-AT"
            ) from None
        raise UserError(
            f"the model's chat template fails on one user message: {reason}\n"
            "  Correct or remove the template in a copy of the model."
        ) from None
    if len(tails) != 1:
        raise UserError(
            f"the model's chat template writes a user's message {len(tails)} times; expected "
            "once. Correct or remove the template in a copy of the model."
        )
    trims = not head.endswith(_PADDING), not tails[0].startswith(_PADDING)
    return Turn(head.removesuffix(_PADDING), tails[0].removeprefix(_PADDING), *trims)


def render_after_answer(library: Any, template: str, codes: Direction) -> str:
    """Return the text that follows the model's answer, or none if the template writes no answer."""
    answer = {"role": "assistant", "content": PLACEHOLDER}
    try:
        text = _render(library, template, [_user_message(template, "a", codes), answer])
    except Exception:
        return ""
    return text.partition(PLACEHOLDER)[2]


def _user_message(template: str, text: str, codes: Direction) -> dict[str, Any]:
    if not takes_language_codes(template):
        return {"role": "user", "content": text}
    languages = {"source_lang_code": codes[0], "target_lang_code": codes[1]}
    return {"role": "user", "content": [{"type": "text", "text": text, **languages}]}


def _render(library: Any, template: str, messages: list[dict[str, Any]]) -> str:
    """Run the template in the sandbox of transformers, with no thought and on a fixed day."""
    return library.apply_chat_template(
        messages,
        chat_template=pin_date(template),
        tokenize=False,
        add_generation_prompt=messages[-1]["role"] == "user",
        enable_thinking=False,
    )
