"""Just enough of bash's syntax to quote a value for the place where it lands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from jobyard.model.errors import JobyardError

Quoter = Callable[[str], str]

_is_safe: Final = re.compile(r"[\w@%+:,./-]+").fullmatch
_HERE_DOCUMENT: Final = re.compile(r"<<-?[ \t]*((?:'[^']*'|\"[^\"]*\"|[^\s;&|<>()])+)")
_VARIABLE_AT_END: Final = re.compile(r"(?<![\\$])\$([A-Za-z_]\w*)\Z")
_CASE: Final = re.compile(r"(?<![^\s;&|(])case\s(?=.*\besac\b)", re.DOTALL)
_FLAT: Final = r"""[^()'"`\\#]*+"""
_BRACKETS: Final = rf"\({_FLAT}(?:\({_FLAT}\){_FLAT})*+\)|`{_FLAT}`"
_PLAIN_PARTS: Final = re.compile(rf"""'[^']*+'|"(?:[^"\\`(]++|{_BRACKETS})*+"|\\.|{_BRACKETS}""")
_NESTS: Final = re.compile(r"""['"`(]|<<|(?<![^\s;&|])#""")
_CODE: Final = ("(", "`", "case")
_GROUP: Final = "(+"  # stands for a bracket inside arithmetic
_CLOSERS: Final = {
    "'": "'", "$'": "'", '"': '"', "`": "`", "${": "}", "(": ")", "((": "))", _GROUP: ")",
    "case": "esac",
}  # fmt: skip


def quote(text: str) -> str:
    return text if _is_safe(text) else _always_quote(text)


def _always_quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _escaping(characters: str) -> Quoter:
    table = {ord(character): "\\" + character for character in characters}
    return lambda text: text.translate(table)


def _arithmetic(text: str) -> str:
    if not re.fullmatch(r"-?\d+", text):  # bash would evaluate anything else
        raise JobyardError(f"{text!r} is not a whole number", "Only numbers can go in (( )).")
    return text


def _in_expansion(text: str) -> str:
    if "<(" in text or ">(" in text:  # bash takes them for syntax there, even in quotes
        raise JobyardError(f"{text!r} cannot go in ${{...}}", "Put it in a shell variable first.")
    return text if text.isalnum() else f'"{_in_double_quotes(text)}"'


_in_backticks: Final = _escaping("\\`$")
_in_double_quotes: Final = _escaping('\\"$`')
_QUOTERS: Final[dict[str, Quoter]] = {
    "'": lambda text: text.replace("'", "'\\''"),
    "$'": _escaping("\\'"),
    '"': _in_double_quotes,
    "${": _in_expansion,
    _GROUP: _arithmetic,
    "((": _arithmetic,
}


class Piece(NamedTuple):
    """Shell text, a comment, or a match of the placeholder pattern with the way to quote it."""

    text: str
    comment: bool = False
    match: re.Match[str] | None = None
    quoter: Quoter = quote


class Outline(NamedTuple):
    """A line less its comment, with `_` for whatever is quoted, escaped or in brackets."""

    text: str
    left_open: str = ""  # a quote, a bracket or a here-document


class _Scanner:
    def __init__(self, command: str, placeholder: re.Pattern[str]) -> None:
        self._text = command
        self._placeholder = placeholder
        self._at = 0
        self._open: list[str] = []  # quotes, brackets and "<<DELIMITER", the innermost last
        self._documents: list[str] = []  # here-documents that begin on the next line

    def __iter__(self) -> Iterator[Piece]:
        text, start = self._text, 0
        while self._at < len(text):
            match = self._placeholder.match(text, self._at)
            if match:
                before = text[start : self._at]
                if self._expands:  # the value must not lengthen the name of a variable
                    before = _VARIABLE_AT_END.sub(r"${\1}", before)
                yield Piece(before)
                yield Piece(match[0], match=match, quoter=self._quoter(match.end()))
                start = self._at = match.end()
            elif self._at_comment():
                code = text[start : self._at].rstrip(" \t")
                end = text.find("\n", self._at) % (len(text) + 1)
                whole_line = not text[text.rfind("\n", 0, self._at) + 1 : self._at].strip()
                end += whole_line and not self._documents
                yield Piece(code)
                yield Piece(text[start + len(code) : end], comment=True)
                start = self._at = end
            else:
                self._at += self._step()
        yield Piece(text[start:])

    def outline(self) -> Outline:
        shown = []
        while self._at < len(self._text) and not self._at_comment():
            start, was_open = self._at, bool(self._open)
            self._at += self._step()
            hidden = was_open or self._open or self._text[start] == "\\"
            shown.append("_" if hidden else self._text[start : self._at])
        return Outline("".join(shown), next(iter(self._open + self._documents), ""))

    @property
    def _context(self) -> str:
        return self._open[-1] if self._open else "("

    @property
    def _expands(self) -> bool:
        context = self._context
        return not _is_literal(context) if context.startswith("<<") else context not in ("'", "$'")

    def _at_comment(self) -> bool:
        return (
            self._text[self._at] == "#"
            and self._context in _CODE
            and (self._at == 0 or self._text[self._at - 1] in " \t\n;&|(")
        )

    def _step(self) -> int:
        """Follow the syntax at the current position. Returns how many characters it takes."""
        context, ahead = self._context, self._text[self._at : self._at + 3]
        in_document = context.startswith("<<")
        if ahead[0] == "\n" and (in_document or context in _CODE):
            return self._next_line(in_document)
        if self._open and not in_document and self._text.startswith(_CLOSERS[context], self._at):
            return len(_CLOSERS[self._open.pop()])
        if context == "'" or (in_document and _is_literal(context)):
            return 1
        if ahead[0] == "\\":
            return 2
        if context == "$'":
            return 1
        for opener, opened in ("$((", "(("), ("$(", "("), ("${", "${"), ("`", "`"):
            if ahead.startswith(opener):
                self._open.append(opened)
                return len(opener)
        if context == '"' or in_document:
            return 1
        if context in ("((", _GROUP):
            self._open += [_GROUP] * (ahead[0] == "(")
            return 1
        for opener in ("$'", "'", '"') if context == "${" else ("$'", "'", '"', "((", "("):
            if ahead.startswith(opener):
                self._open.append(opener)
                return len(opener)
        if self._open and context in _CODE and _CASE.match(self._text, self._at):
            self._open.append("case")  # the brackets of its patterns close nothing
            return len("case")
        if ahead == "<<<":
            return 3
        if context != "${" and (document := _HERE_DOCUMENT.match(self._text, self._at)):
            self._documents.append("<<" + document[1])
            return len(document[0])
        return 1

    def _next_line(self, in_document: bool) -> int:
        if not in_document:
            if not self._documents:
                return 1
            self._open.append(self._documents.pop(0))
        line = self._text[self._at + 1 :].partition("\n")[0]
        if line.lstrip("\t") != _delimiter(self._context):
            return 1
        self._open.pop()
        return 1 + len(line)

    def _quoter(self, end: int) -> Quoter:
        context = self._context
        if context.startswith("<<"):
            inner: Quoter = str if _is_literal(context) else _in_backticks
        else:
            redirects = self._text.startswith(("<", ">"), end)  # `echo 3>x` would print nothing
            inner = _QUOTERS.get(context, _always_quote if redirects else quote)
        delimiters = {_delimiter(opened) for opened in self._open if opened.startswith("<<")}
        backticks = self._open.count("`")
        if not delimiters and not backticks:
            return inner

        def nested(text: str) -> str:
            if any(line.lstrip("\t") in delimiters for line in text.split("\n")):
                raise JobyardError(
                    f"the value {text!r} would end its here-document", "Use another delimiter."
                )
            text = inner(text)
            for _ in range(backticks):
                text = _in_backticks(text)
            return text

        return nested


def scan(command: str, placeholder: re.Pattern[str]) -> list[Piece]:
    return [piece for piece in _Scanner(command, placeholder) if piece.text]


def outline(line: str) -> Outline:
    plain = _PLAIN_PARTS.sub("_", line)  # most lines need no more, and a list may have a million
    return _Scanner(line, _NESTS).outline() if _NESTS.search(plain) else Outline(plain)


def _is_literal(document: str) -> bool:
    return any(character in document for character in "'\"\\")


def _delimiter(document: str) -> str:
    return re.sub(r"['\"\\]", "", document[2:])
