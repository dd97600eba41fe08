"""Reads a thread's stack, and gives each distinct stack a number. It keeps no frame, function or variable."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from types import CodeType
from typing import Any

from envtrack.journal.profiles import Call
from envtrack.model.profile import Frame, mark
from envtrack.record.trainer.observing.lines import Lines
from envtrack.record.trainer.observing.observations import Observations
from envtrack.record.trainer.observing.other_threads import frames_of, variables_of
from envtrack.redaction import Redactor

MOST_STACKS = 10_000
"""Beyond that, a new stack counts as the longest known one that it starts with."""
_MOST_REMEMBERED = 5_000
OUTERMOST, INNERMOST = 40, 80
"""The frames that are kept of a deeper stack."""
MOST_NAME_LENGTH = 120
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\]|<ipython-input")
_OURS = re.compile(r"_?envtrack(_boot|_torch|_mlflow|_wandb)?(\.|$)")
_HASH_IN_A_NAME = re.compile(r"\.\w{40,}")

_Position = tuple[CodeType, int, Mapping[str, Any]]
"""A frame's code, the offset in it, and its module's variables."""


class Stacks:
    """Owns the numbers of the stacks seen so far. Only the observer's thread uses it."""

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self.redactor = Redactor()
        self._roots = roots()
        self._frames: dict[tuple[str, str, int, int], Frame | None] = {}
        self._lines: dict[tuple[str, str, int], Lines] = {}
        self._numbers: dict[tuple[int, Frame], int] = {}
        self.callers = [0]
        """For each stack's number, that of the stack without its innermost frame."""
        self._innermost: dict[int, Frame] = {}
        self._new_calls: list[Call] = []

    def read(self, thread: int, *, with_looks: bool = True) -> int | None:
        """The number of the thread's stack. None if the thread is gone."""
        positions, activities = self._walk(thread, with_looks)
        if not positions:
            return None
        if len(positions) > OUTERMOST + INNERMOST:
            del positions[INNERMOST:-OUTERMOST]
        frames = []
        for code, offset, variables in reversed(positions):
            key = code.co_filename, code.co_name, code.co_firstlineno, offset
            try:
                frame = self._frames[key]
            except KeyError:
                frame = self._remember(key, self._describe(code, offset, variables))
            if frame:
                frames.append(frame)
        number = 0
        for frame in (*_without_depths(frames), *map(mark, activities)):
            number = self._extended(number, frame)
        return number

    def frames(self, number: int) -> tuple[Frame, ...]:
        """Of the stack with that number, the outermost first."""
        frames = []
        while number:
            frames.append(self._innermost[number])
            number = self.callers[number]
        return tuple(reversed(frames))

    def marked(self, number: int, activity: str) -> int:
        return self._extended(number, mark(activity))

    def take_new_calls(self) -> list[Call]:
        calls, self._new_calls = self._new_calls, []
        return calls

    def _walk(self, thread: int, with_looks: bool) -> tuple[list[_Position], list[str]]:
        """Innermost first. Nothing here lets go of the GIL, so the trainer cannot return from a frame that we hold."""
        looks = self._observations.looks if with_looks else {}
        positions: list[_Position] = []
        looked_at: dict[str, list[Callable[[], Mapping[str, Any]]]] = {}
        for frame in frames_of(thread):
            code = frame.f_code
            positions.append((code, frame.f_lasti, frame.f_globals))
            if code.co_name in looks:
                looked_at.setdefault(code.co_name, []).append(partial(variables_of, frame))
        answers = [looks[function](calls[::-1]) for function, calls in looked_at.items()]
        return positions, [activity for activity in answers if activity]

    def _extended(self, caller: int, frame: Frame) -> int:
        number = self._numbers.get((caller, frame))
        if number is None:
            if len(self.callers) > MOST_STACKS:
                return caller
            number = self._numbers[caller, frame] = len(self.callers)
            self.callers.append(caller)
            self._innermost[number] = frame
            self._new_calls.append((number, caller, frame))
        return number

    def _remember(self, key: tuple[str, str, int, int], frame: Frame | None) -> Frame | None:
        if len(self._frames) >= _MOST_REMEMBERED:
            self._frames.clear()
            self._lines.clear()
        self._frames[key] = frame
        return frame

    def _describe(self, code: CodeType, offset: int, variables: Mapping[str, Any]) -> Frame | None:
        """None for envtrack's own wrappers, which differ between runs that are otherwise the same."""
        name = variables.get("__name__")
        module = _HASH_IN_A_NAME.sub("", name) if isinstance(name, str) and name else "?"
        if _OURS.match(module):
            return None
        function = getattr(code, "co_qualname", code.co_name).replace("<locals>.", "")
        meanings = self._observations.meanings
        activity = next((means for glob, means in meanings if fnmatchcase(f"{module}:{code.co_name}", glob)), "")
        if not is_own_code(code.co_filename, module):
            return Frame(module[:MOST_NAME_LENGTH], function[:MOST_NAME_LENGTH], activity=activity)
        key = code.co_filename, code.co_name, code.co_firstlineno
        line = (self._lines.get(key) or self._lines.setdefault(key, Lines(code))).at(offset)
        texts = (module, function, shown_path(code.co_filename, self._roots), line.calls)
        module, function, file, calls = (self.redactor.text(text)[-MOST_NAME_LENGTH:] for text in texts)
        return Frame(module, function, file, line.number, calls, line.digest, activity)


def shown_path(path: str, roots: list[str]) -> str:
    if _NOTEBOOK_CELL.search(path):
        return "<cell>"
    return next((path.removeprefix(root) for root in roots if path.startswith(root)), path)


def _without_depths(frames: list[Frame]) -> list[Frame]:
    """The insides of an import or a compiler have thousands of stacks, and none that the user could act on."""
    end = len(frames)
    for index in range(len(frames) - 1, -1, -1):
        frame = frames[index]
        if frame.file:
            break
        if frame.activity == "compile" or frame.module == "importlib._bootstrap":
            end = index + 1
    return frames[:end]


def is_own_code(path: str, module: str) -> bool:
    if path.startswith("<") or not path:  # `python -c` and standard input, or else code that a library has generated
        return module == "__main__" and not path.startswith("<frozen") and bool(path)
    is_compiled_by_torch = module.startswith("torch.")
    return not (path.startswith(_STANDARD_LIBRARY) or _INSTALLED.search(path) or is_compiled_by_torch)


def roots() -> list[str]:
    """The folders from which paths are shown: the working directory, and else the script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    try:
        folders = [os.getcwd(), os.path.dirname(os.path.abspath(script))] if isinstance(script, str) else [os.getcwd()]
    except OSError:  # the working directory has been deleted
        return []
    return [folder + os.sep for folder in folders]
