"""Paths with wildcards, such as `counts/{book}.txt` and `reads/{lane,\\d+}.fq`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from jobyard.model.errors import JobyardError, suggest

_TOKEN = re.compile(
    r"\{\{|\}\}|\{\s*(?P<name>[^\W\d]\w*)\s*(?:,\s*(?P<regex>(?:[^{}]|\{[\d,]*\})+))?\}|[{}]"
)


class Pattern:
    """A path with wildcards. Doubled braces stand for literal ones."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.literals = [""]  # around and between the wildcards
        self.uses: list[str] = []
        self.constraints: dict[str, str] = {}
        position = 0
        for token in _TOKEN.finditer(text):
            self.literals[-1] += text[position : token.start()]
            position = token.end()
            if name := token["name"]:
                self.uses.append(name)
                self.literals.append("")
                if token["regex"]:
                    self.constraints[name] = token["regex"]
            elif len(token[0]) == 2:
                self.literals[-1] += token[0][0]
            elif formatted := re.match(r"\{(\w+)(:[^{}]+)\}", text[token.start() :]):
                raise JobyardError(
                    f"the wildcard {formatted[0]} in '{text}' cannot have a format",
                    f'Write {{{formatted[1]}}}, and format its values: f"{{value{formatted[2]}}}".',
                )
            else:
                raise JobyardError(
                    f"'{text}' has a brace that is not part of a wildcard",
                    "Write a wildcard as {name} or {name,REGEX}, and a literal brace twice.",
                )
        self.literals[-1] += text[position:]
        self.names = tuple(dict.fromkeys(self.uses))

    def format_string(self, names: Sequence[str]) -> str:
        """The pattern for `str.format`, which takes the values in the order of `names`."""
        parts = [escape_braces(self.literals[0])]
        for name, literal in zip(self.uses, self.literals[1:], strict=True):
            if name not in names:
                remedy = suggest(name, names) if names else "Name it in the output too."
                raise JobyardError(f"nothing gives a value to {{{name}}} in '{self.text}'", remedy)
            parts += f"{{{names.index(name)}}}", escape_braces(literal)
        return "".join(parts)

    def regex(self, constraints: Mapping[str, str]) -> re.Pattern[str]:
        parts, seen = [re.escape(self.literals[0])], set()
        for name, literal in zip(self.uses, self.literals[1:], strict=True):
            allowed = self.constraints.get(name) or constraints.get(name) or "(?s:.+)"
            allowed = re.sub(r"^\^|(?<!\\)\$$", "", allowed)  # a constraint spans its value anyway
            parts += (
                f"(?P={name})" if name in seen else f"(?P<{name}>{allowed})",
                re.escape(literal),
            )
            seen.add(name)
        try:
            return re.compile("".join(parts))
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            fault = error.msg if isinstance(error, re.error) else "it is too large"
            raise JobyardError(
                f"a constraint on '{self.text}' is not a regular expression: {fault}",
                r"Write it like {lane,\d+}.",
            ) from None


def fixed_folder(start: str) -> str:
    """The folder that every path lies in which begins with this text."""
    folder, slash, _ = start.rpartition("/")
    return folder or slash or "."


def escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
