"""The text before a source that tells a pretrained model what to do: a tag, or a task of T5."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pipetrain.data.tokenizers.interface import Direction
from pipetrain.data.tokenizers.languages import (
    english_name,
    find_code,
    format_codes,
    is_language,
    matching_codes,
    why_not_found,
)

ANY_SOURCE = ""
"""The source language of a learned prefix that serves every source."""
_TASK = re.compile(r"translation_(.+?)_to_(.+)")
_INSTRUCTION = re.compile(r"translate [A-Z][^:]{1,30} to [A-Z][^:]{1,30}:\s*")
_TAG = re.compile(r"\u2581?(<2([\w-]+)>|>>([\w-]+)<<)")
_TAG_AND_SPACE = re.compile(rf"{_TAG.pattern}\s*")


@dataclass(frozen=True)
class Prefixes:
    """The tags and tasks that one model knows. Each method's `codes` are those of --lang-codes."""

    tags: Mapping[str, str]
    """The tag of each target language: MADLAD's <2de> or Marian's >>deu<<."""
    tasks: Mapping[Direction, str]
    """The prefix of each direction, such as `translate English to German: `."""
    other_tasks: Collection[str]
    """The prefixes of all tasks in the config, such as `summarize: `."""
    for_any_source: Mapping[str, str]
    """The prefix, by target language, of each direction that has no task."""

    def find(self, direction: Direction, codes: Mapping[str, str]) -> str | None:
        """Return the prefix for the direction, or None if the model needs one and has none."""
        target = direction[1]
        if target in self.for_any_source:
            return self.tasks.get(direction, self.for_any_source[target])
        if (target or len(self.tags) < 2) and (task := find_task(self.tasks, direction, codes)):
            return self.tasks[task]
        if not self.tags:
            return None if any(self.tasks.values()) else ""
        if not target and len(self.tags) == 1:
            [target] = self.tags
        code = find_code(target, codes.get(target), self.tags)
        return f"{self.tags[code]} " if code else None

    def why_not_found(self, direction: Direction, codes: Mapping[str, str]) -> str:
        """Explain why `find` gave None, with what the model has and what to do."""
        source, target = direction
        if self.tags and target:
            return why_not_found(target, codes.get(target), self.tags)
        if self.tags:
            return (
                "the model translates into several languages. Name one with -t, or begin each line "
                f"with its tag, such as {self.tags[min(self.tags)]}\n{format_codes(self.tags)}"
            )
        problem = "the model needs its task before each source."
        if source and target:
            problem = f"the model has no task for {source} to {target}."
        tasks = ", ".join(f"-s {source} -t {target}" for source, target in self.tasks)
        return (
            f"{problem} It translates with {tasks}.\n  Choose one of those, or fine-tune it. For "
            "another task, give --source-prefix TEXT, or --source-prefix '' for none."
        )

    def prefix_of_line(self, line: str, any_task: bool) -> str:
        """Return the line's leading tag or translation task. `any_task` admits other tasks too."""
        if tag := self._tag_before(line):
            return tag
        if any(self.tasks.values()) and (task := _INSTRUCTION.match(line)):
            return task[0]
        known = [*self.tasks.values(), *(self.other_tasks if any_task else ())]
        return max(filter(line.startswith, known), key=len, default="")

    def without_tag(self, line: str) -> str:
        """Return the line without the language tag that it may begin with."""
        return line.removeprefix(self._tag_before(line))

    def _tag_before(self, line: str) -> str:
        """Return the known tag that the line begins with and the spaces after it, or else ''."""
        tag = _TAG_AND_SPACE.match(line)
        return tag[0] if tag and self.tags.get(tag[2] or tag[3]) == tag[1] else ""

    def new_tag(self, code: str) -> str:
        """Return a tag of this model's form."""
        is_marian = next(iter(self.tags.values())).startswith(">>")
        return f">>{code}<<" if is_marian else f"<2{code}>"


def read_prefixes(
    config: dict[str, Any], tokens: Collection[str], learned: Mapping[Direction, str]
) -> Prefixes:
    """Collect the prefixes of the config's tasks, of the vocabulary's tags, and of fine-tuning."""
    matches = filter(None, map(_TAG.fullmatch, tokens))
    tags = {match[2] or match[3]: match[1] for match in matches}
    tasks = {pair: task.get("prefix") or "" for pair, task in translation_tasks(config).items()}
    others = [task.get("prefix") or "" for task in _tasks(config).values()]
    tasks |= {pair: prefix for pair, prefix in learned.items() if pair[0] != ANY_SOURCE}
    for_any = {pair[1]: prefix for pair, prefix in learned.items() if pair[0] == ANY_SOURCE}
    return Prefixes(tags if any(map(is_language, tags)) else {}, tasks, others, for_any)


def make_task_prefix(direction: Direction, codes: Mapping[str, str]) -> str:
    """Return a new prefix in T5's words, such as `translate German to Czech: `."""
    source, target = (english_name(codes.get(lang, lang)) for lang in direction)
    return f"translate {source} to {target}: "


def translation_tasks(config: dict[str, Any]) -> dict[Direction, dict[str, Any]]:
    """Return the prefix and the search that a model's config has for each direction."""
    names = filter(None, map(_TASK.fullmatch, _tasks(config)))
    return {(name[1], name[2]): _tasks(config)[name[0]] for name in names}


def find_task(
    tasks: Collection[Direction], direction: Direction, codes: Mapping[str, str]
) -> Direction | None:
    """Return the one task that fits. A language that is empty fits any."""
    if direction in tasks:
        return direction
    fitting = list(tasks)
    for side, lang in enumerate(direction):
        if lang:
            known = matching_codes(codes.get(lang, lang), {task[side] for task in fitting})
            fitting = [task for task in fitting if task[side] in known]
    return fitting[0] if len(fitting) == 1 else None


def _tasks(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the settings of each task in a model's config, by the task's name."""
    tasks = config.get("task_specific_params") or {}
    return {name: task for name, task in tasks.items() if isinstance(task, dict)}
