"""Pick out of a command line the words that are for a batch script, and for its `sbatch`."""

from __future__ import annotations

from collections.abc import Sequence

import click
from msgspec import Struct

from jobyard.formats.batch import sbatch_options


class ScriptWords(Struct, frozen=True):
    options: tuple[str, ...] = ()  # of sbatch
    arguments: tuple[str, ...] = ()  # what follows `--`


class TakesScriptWords(click.Command):
    """A command that also takes sbatch's options and a script's arguments, as `script_words`.

    Its own flags win over sbatch's of the same name.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {
            flag: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for flag in option.opts
        }
        ours, script_words = _split(args, own)
        left = super().parse_args(ctx, ours)
        ctx.params["script_words"] = script_words
        return left


def _split(given: Sequence[str], own: dict[str, bool]) -> tuple[list[str], ScriptWords]:
    """Separate Jobyard's words from the script's. `own` says if each of our flags takes a value."""
    words, ours, options, has_file = iter(given), list[str](), list[str](), False
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        name = flag[2:] or sbatch_options.SHORT.get(flag[1:], "")
        if word == "--":
            if has_file:
                break
            ours += word, *words
        elif word[:1] != "-" or word == "-":
            has_file = True
            ours.append(word)
        elif flag in own or name not in sbatch_options.KNOWN:
            ours.append(word)
            if _awaits_value(word, own) and (value := next(words, None)) is not None:
                ours.append(value)
        elif word == flag and name not in sbatch_options.SWITCHES:
            if (value := next(words, None)) is None:
                raise click.UsageError(f"Option '{flag}' requires an argument.")
            options.append(f"--{name}={value}")
        else:
            options.append(word)
    return ours, ScriptWords(tuple(options), tuple(words))


def _awaits_value(word: str, own: dict[str, bool]) -> bool:
    if word.startswith("--"):
        return own.get(word, False)
    takes_value = [own.get(f"-{letter}", False) for letter in word[1:]]  # as in -kj
    return takes_value[-1] and not any(takes_value[:-1])
