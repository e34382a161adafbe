"""Writing a base model's card, and reading an export's as the hub does."""

import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt


def write_front_matter(folder, **fields):
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(fields)}---\n# A model\n")
    return folder


def read_card(folder, name="README.md"):
    """Return the front matter and the body."""
    card = ModelCard.load(folder / name)
    return card.data.to_dict(), card.text


def code_blocks(body):
    """Return the code of each language."""
    tokens = MarkdownIt().parse(body)
    return {token.info: token.content for token in tokens if token.type == "fence"}
