"""The `envtrack.observe` entry point: counts any program's steps, and notes what its model and compiler do.

It puts no hook on any module, draws no random number and never waits for the GPU.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

import envtrack
from envtrack_torch.compiles import Compiles
from envtrack_torch.counting import HERE, StepRule, target_of
from envtrack_torch.digests import Digests
from envtrack_torch.graph_breaks import optimizers_that_break
from envtrack_torch.inputs import MODULE_CALL, Inputs
from envtrack_torch.neighbours import observe_neighbours
from envtrack_torch.parameters import Parameters

Hook = Callable[[Any, object, object], None]


def install(observations: envtrack.Observations) -> None:
    if not hasattr(getattr(torch, "compiler", None), "is_dynamo_compiling"):
        return  # before torch 2.3, a hook cannot keep out of the compiler's way
    before_update, after_update = _Steps(observations).hooks()
    observations.undo.append(optimizers.register_optimizer_step_pre_hook(before_update).remove)
    observations.undo.append(optimizers.register_optimizer_step_post_hook(after_update).remove)
    observations.means("torch._dynamo.convert_frame:*", "compile")
    observations.means("torch._inductor.compile_fx:*", "compile")
    observations.look_at(MODULE_CALL, Inputs(observations).look)
    observations.poll(Compiles(observations).poll)
    observe_neighbours(observations)


class _Steps:
    """Owns the two hooks that all optimizers call, and runs on the thread that calls them."""

    def __init__(self, observations: envtrack.Observations) -> None:
        self._observations = observations
        self._rule = StepRule()
        self._last_optimizer_id: int | None = None
        """None once another update has begun."""
        self._has_failed = False
        self._last_update_ended_step = False
        self._sole: Any = None
        """The digests' count of an optimizer whose every update is a step. Most of its updates need only counting."""
        self._parameters = Parameters(observations)
        self._breaking = optimizers_that_break()
        # The public `torch.compiler.disable` would import the compiler at once, which takes a second.
        self._uncompiled = torch._disable_dynamo(lambda hook, optimizer: hook(optimizer, (), {}))
        self._set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        self._digests = Digests(observations)  # after all that can fail, because it wraps functions of torch
        observations.poll(self._parameters.ask)

    def hooks(self) -> tuple[Hook, Hook]:
        """They are plain functions, because the compiler of torch 2.3 fails on a hook that is a bound method."""
        digests, parameters, advance = self._digests, self._parameters, self._observations.optimizer.advance
        is_compiling, breaking, uncompiled = torch.compiler.is_dynamo_compiling, self._breaking, self._uncompiled

        def before_update(optimizer: Any, args: object, kwargs: object) -> None:
            if is_compiling():
                if type(optimizer) in breaking:
                    self._last_optimizer_id = None
                return
            self._last_optimizer_id = None
            followed = digests.followed.get(id(optimizer))
            reference = followed.optimizer if followed else None
            if (reference is None or reference() is not optimizer) and digests.takes_more:
                compiler = self._set_compiler(None)
                try:
                    digests.guarded(digests.begin, optimizer)
                finally:
                    self._set_compiler(compiler)

        def after_update(optimizer: Any, args: object, kwargs: object) -> None:
            if is_compiling():
                # The compiler must not trace our code. Where leaving the graph would change it, no step is counted.
                if type(optimizer) in breaking:
                    uncompiled(after_update, optimizer)
                return
            # A subclass that calls its parent's `step` ends twice in a row.
            key = id(optimizer)
            if self._last_optimizer_id == key or self._has_failed:
                return
            self._last_optimizer_id = key
            sole = self._sole
            reference = sole.optimizer if sole else None
            is_sole = reference is not None and reference() is optimizer and digests.followed.get(key) is sole
            if is_sole and sole.step < sole.next_look and not parameters.is_wanted:
                sole.step += 1
                advance()
                return
            # Inside a compiled function this hook may run uncompiled, and the compiler would then take what it calls.
            compiler = self._set_compiler(None)
            try:
                self._count(optimizer)
            except Exception as error:  # noqa: BLE001 - nothing may raise into training
                self._has_failed = True
                reason = envtrack.redact(f"{type(error).__name__}: {error}")
                logging.getLogger("envtrack").warning("envtrack: steps are no longer observed: %s", reason)
            finally:
                self._set_compiler(compiler)

        return before_update, after_update

    def _count(self, optimizer: Any) -> None:
        target = target_of(optimizer)
        self._digests.after_update(optimizer, target)
        ends = self._rule.after_update(target)
        self._observations.has_uncounted_update = not ends.here
        followed = self._digests.followed.get(id(optimizer))
        is_whole_step = ends is HERE and self._last_update_ended_step
        self._sole = followed if is_whole_step and followed and followed.target == target else None
        self._last_update_ended_step = ends.here
        if ends.at_previous_update:
            self._observations.optimizer.advance(2 if ends.here else 1)
        elif ends.here:
            self._observations.optimizer.advance()
        if self._parameters.is_wanted:
            self._parameters.look(optimizer, ends.here)
