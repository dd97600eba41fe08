"""Sees the optimizers' updates, also those that `GradScaler` skips and those inside a CUDA graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from envtrack_torch.counting import HERE, Ends, StepRule, target_of
from envtrack_torch.graph_breaks import optimizers_that_break
from envtrack_torch.guard import Guard, harmless
from envtrack_torch.patches import Method, wrap_method
from envtrack_torch.phases import Phases

_AWAITED, _BEGUN, _ENDED = "awaited", "begun", "ended"
_Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]


class Listener(Protocol):
    guard: Guard
    phases: Phases

    def is_watched(self, optimizer: Any) -> bool:
        """Asked once for each optimizer."""

    def begin_update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Called only in a step that is timed."""

    def end_update(self, optimizer: Any, ends: Ends, was_skipped: bool) -> None: ...

    def end_step(self, ended: str) -> None:
        """Called in place of `end_update` while each update is a whole step. It must not raise."""

    def on_unseen_update(self, is_replay: bool) -> None:
        """An update was captured in a CUDA graph, or such a graph was replayed."""

    def on_unknown_graph(self) -> None:
        """A CUDA graph was replayed that had been captured before the hooks were there."""


def unwrapped(optimizer: Any) -> Any:
    """Accelerate, Lightning Fabric and DeepSpeed wrap the optimizer that calls the hooks."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def _nobody() -> None:
    """Like a weak reference whose object is gone."""


class Updates:
    """Owns the hooks that all optimizers call, and tells a listener where the rule finds the ends of steps.

    It runs on the thread that calls the optimizer. The two hooks run in every step, and are as short as they can be.
    """

    # What every step uses is in slots, which are quicker to reach.
    __slots__ = ("__dict__", "_sole_optimizer", "_update")

    def __init__(self, listener: Listener, rule: StepRule) -> None:
        self.guard = listener.guard
        self._listener = listener
        self._phases = listener.phases
        self._rule = rule
        self._is_watched: dict[int, bool] = {}  # by the optimizer's id
        self._update = _ENDED
        self._last_optimizer_id = 0
        self._last_update_ended_step = False
        self._sole_optimizer: Callable[[], Any] = _nobody
        """One whose every update is a whole step. The rule need not be asked until another optimizer is called."""
        self._captured_graph_id: int | None = None
        self._holds_update: dict[int, bool] = {}  # by the id of a CUDA graph
        # The compiler must not trace our code. Where leaving the graph would change it, the update goes unseen.
        self._breaking = optimizers_that_break()
        self._uncompiled = torch.compiler.disable(lambda hook, *arguments: hook(*arguments))

    def install(self, undo: list[Callable[[], object]]) -> None:
        before_step, after_step = self._hooks()
        undo.append(register_optimizer_step_pre_hook(before_step).remove)
        undo.append(register_optimizer_step_post_hook(after_step).remove)
        undo.append(wrap_method(torch.amp.GradScaler, "step", self._wrap_scaler_step))
        undo.append(wrap_method(torch.cuda.CUDAGraph, "capture_begin", self._wrap_capture_begin))
        undo.append(wrap_method(torch.cuda.CUDAGraph, "capture_end", self._wrap_capture_end))
        undo.append(wrap_method(torch.cuda.CUDAGraph, "replay", self._wrap_replay))

    def _hooks(self) -> tuple[_Hook, _Hook]:
        """They are plain functions, because the compiler of torch 2.3 fails on a hook that is a bound method."""
        phases, end_step, breaking, uncompiled = self._phases, self._listener.end_step, self._breaking, self._uncompiled

        def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling():
                if type(optimizer) in breaking:
                    uncompiled(before_step, optimizer, args, kwargs)
                return
            self._update = _BEGUN
            if phases.is_timed:
                self._begin_update(optimizer, args, kwargs)

        def after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling():
                if type(optimizer) in breaking:
                    uncompiled(after_step, optimizer, args, kwargs)
                return
            sole = self._sole_optimizer
            if self._update is _BEGUN and optimizer is sole():
                self._update = _ENDED
                end_step("optimizer")
            else:
                self._end_update(optimizer, was_skipped=False)

        return before_step, after_step

    @harmless
    def _begin_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._watches(optimizer):
            self._listener.begin_update(args, kwargs)

    @harmless
    def _end_update(self, optimizer: Any, *, was_skipped: bool) -> None:
        # A subclass that calls its parent's `step` ends twice in a row.
        has_ended_already = self._update is _ENDED and id(optimizer) == self._last_optimizer_id
        if has_ended_already or not self._watches(optimizer):
            return
        self._update, self._last_optimizer_id = _ENDED, id(optimizer)
        if self._captured_graph_id is not None:
            self._holds_update[self._captured_graph_id] = True
            self._listener.on_unseen_update(is_replay=False)
            return
        ends = self._rule.after_update(target_of(optimizer))
        is_whole_step = ends is HERE and self._last_update_ended_step
        self._sole_optimizer = weakref.ref(optimizer) if is_whole_step else _nobody
        self._last_update_ended_step = ends.here
        self._listener.end_update(optimizer, ends, was_skipped)

    def _watches(self, optimizer: Any) -> bool:
        key = id(optimizer)
        if key not in self._is_watched:
            self._is_watched[key] = self._listener.is_watched(optimizer)
            weakref.finalize(optimizer, self._is_watched.pop, key)  # a later object may get the same id
        return self._is_watched[key]

    def _wrap_scaler_step(self, step: Method) -> Method:
        def wrapper(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return step(scaler, optimizer, *args, **kwargs)
            self._update = _AWAITED
            result = step(scaler, optimizer, *args, **kwargs)
            if self._update is _AWAITED:
                self._on_skipped(scaler, optimizer)
            return result

        return wrapper

    @harmless
    def _on_skipped(self, scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._end_update(unwrapped(optimizer), was_skipped=True)

    def _wrap_capture_begin(self, capture_begin: Method) -> Method:
        def wrapper(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = capture_begin(graph, *args, **kwargs)
            self._captured_graph_id, self._sole_optimizer = id(graph), _nobody
            self._holds_update[id(graph)] = False
            return result

        return wrapper

    def _wrap_capture_end(self, capture_end: Method) -> Method:
        def wrapper(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._captured_graph_id = None
            return capture_end(graph, *args, **kwargs)

        return wrapper

    def _wrap_replay(self, replay: Method) -> Method:
        def wrapper(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = replay(graph, *args, **kwargs)
            if not is_dynamo_compiling() and self._holds_update.get(id(graph)) is not False:
                self._on_replay(graph)
            return result

        return wrapper

    @harmless
    def _on_replay(self, graph: Any) -> None:
        if id(graph) in self._holds_update:
            self._listener.on_unseen_update(is_replay=True)
        else:
            self._holds_update[id(graph)] = False
            self._listener.on_unknown_graph()
