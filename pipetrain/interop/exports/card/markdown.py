"""Pieces of Markdown, in which a user's text stays text."""

import json
from collections.abc import Iterable, Mapping


def quoted(text: str) -> str:
    """Return text as a JSON string in a code span, which no character of it can end."""
    characters = (
        character if character.isprintable() else json.dumps(character)[1:-1]
        for character in json.dumps(text, ensure_ascii=False)
    )
    return "`" + "".join(characters).replace("`", "\\u0060") + "`"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def fields(values: Mapping[str, object]) -> str:
    """Return a list with a line for each value that is not empty."""
    return bullets(f"{label}: {value}" for label, value in values.items() if value)


def code_block(language: str, code: str) -> str:
    """Return a block whose fence is longer than any row of backticks in the code."""
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}{language}\n{code}\n{fence}"


def section(title: str, *paragraphs: str) -> str:
    """Return a heading and those paragraphs that are not empty."""
    return "\n\n".join([title, *filter(None, paragraphs)])
