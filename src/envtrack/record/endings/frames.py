"""Describes frames by file, function and line. It reads no variable and no source file, and keeps no frame."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from types import FrameType

from envtrack.model.last_state import Thread
from envtrack.model.profile import Frame, Stack
from envtrack.record.trainer.observing.other_threads import current_frames, frames_of
from envtrack.record.trainer.observing.stacks import (
    INNERMOST,
    MOST_NAME_LENGTH,
    OUTERMOST,
    is_own_code,
    roots,
    shown_path,
)
from envtrack.redaction import Redactor

RawFrame = tuple[str, str, int]
"""A path, a function and a line."""

_MOST_THREADS = 256
_BEFORE_A_MODULE = re.compile(r".*[/\\]((site|dist)-packages|python3\.\d+t?|Lib)[/\\]")
_OURS = re.compile(r"(.*[/\\])?(envtrack(_torch|_mlflow|_wandb)[/\\]\w+|envtrack[/\\](record|runtime)[/\\].*)\.py")
_OUR_THREADS_START = re.compile(r".*envtrack[/\\]runtime[/\\]threads\.py")
_MAIN_WITHOUT_A_FILE = re.compile(r"<(stdin|string|ipython-input.*|python-input.*)>")


def raw_frame(frame: FrameType, line: int | None) -> RawFrame:
    code = frame.f_code
    return code.co_filename, getattr(code, "co_qualname", code.co_name), line or code.co_firstlineno


def raw_stack(frame: FrameType | None) -> list[RawFrame]:
    """The outermost first. Another thread's frame must come from `current_frames`."""
    frames = []
    while frame:
        frames.append(raw_frame(frame, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


def stack_of_thread(thread: int) -> list[RawFrame]:
    return [raw_frame(frame, frame.f_lineno) for frame in reversed(frames_of(thread))]


class Describer:
    """Knows from which folders paths are shown, and what to redact. It never changes, so any thread may use it."""

    def __init__(self, folders: Sequence[str] | None = None) -> None:
        """`folders` are by default this program's."""
        self.redactor = Redactor()
        self._roots = _own_folders() if folders is None else list(folders)

    def stack(self, frames: Iterable[RawFrame]) -> Stack:
        kept = [frame for frame in frames if not _OURS.fullmatch(frame[0])]
        del kept[OUTERMOST:-INNERMOST]
        return tuple(self._frame(*frame) for frame in kept)

    def other_threads(self, trainer: int) -> tuple[Thread, ...]:
        """The program's, without envtrack's own."""
        stacks = {thread: raw_stack(frame) for thread, frame in current_frames().items() if thread != trainer}
        listed = dict(getattr(threading, "_active", {}))
        return tuple(
            Thread(self._name(listed[thread].name) if thread in listed else "unnamed", self.stack(frames))
            for thread, frames in list(stacks.items())[:_MOST_THREADS]
            if frames and not _OUR_THREADS_START.fullmatch(frames[0][0])
        )

    def _name(self, text: str) -> str:
        return self.redactor.text(text)[-MOST_NAME_LENGTH:]

    def _frame(self, path: str, function: str, line: int) -> Frame:
        """Unlike in a profile, a library's frame has its line too."""
        function = self._name(function.replace("<locals>.", ""))
        is_main = _MAIN_WITHOUT_A_FILE.fullmatch(path) and not function.startswith("__")  # a dataclass's are <string>
        if is_own_code(path, "__main__" if is_main else ""):
            file = self._name(shown_path(path, self._roots))
            return Frame(_module_at(file), function, file, line)
        return Frame(self._name(_module_at(path)), function, line=line)


def _own_folders() -> list[str]:
    """By the time that Python exits, it has taken the script's path out of `__main__`. It is still an argument."""
    folders = roots()
    scripts = [os.path.join(folder, each) for folder in folders[:1] for each in sys.argv[:1] if each.endswith(".py")]
    return [*folders, *(os.path.dirname(each) + os.sep for each in scripts)]


def _module_at(path: str) -> str:
    inside = _BEFORE_A_MODULE.sub("", path.removeprefix("<frozen ").strip("<>"), count=1)
    return re.sub(r"[/\\]", ".", inside.removesuffix(".py")).removesuffix(".__init__") or "?"
