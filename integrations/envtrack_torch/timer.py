"""What `instrument` and the callbacks share: which phase a step is in, and the timing of forward and backward."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

import envtrack
from envtrack_torch.calls import BackwardHook, stop_timing_calls, time_calls
from envtrack_torch.clocks import LEFT_OUT, OTHER, CudaClock, Mark, Timeline

if TYPE_CHECKING:
    from envtrack import Tracking

P = ParamSpec("P")
T = TypeVar("T", bound="Timer")

_after_backward = torch.autograd.Variable._execution_engine.queue_callback


def harmless(method: Callable[Concatenate[T, P], None]) -> Callable[Concatenate[T, P], None]:
    """For all that training calls: an error ends the timing, and training goes on."""

    @functools.wraps(method)
    def guarded(timer: T, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not timer.removed:
            try:
                method(timer, *args, **kwargs)
            except Exception as error:  # noqa: BLE001 - nothing may raise into training
                message = envtrack.redact(f"{type(error).__name__}: {error}")
                logging.getLogger("envtrack").warning("envtrack: steps are no longer timed: %s", message)
                timer.remove()

    return guarded


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class Timer:
    """Times the steps of one model. It keeps neither the model nor any tensor alive."""

    def __init__(self, tracking: Tracking, model: Any) -> None:
        self.removed = False
        self.thread = get_ident()
        self.in_forward = False
        self.undo: list[Callable[[], object]] = []
        self._steps = tracking.steps
        self._model = weakref.ref(model)
        self._timeline = Timeline(self._steps.record)
        self._cuda_clock: CudaClock | None = None
        self._add_mark: Callable[[Mark], None] = self._add_first_mark
        self._backward_hook = BackwardHook(self._on_output_gradient)
        self._phase = LEFT_OUT  # what comes before the first batch is set-up
        self._passed = self._ended_steps = 0
        self._user_phases: list[str] = []
        self._hidden_user_phases = 0
        self._modules: list[weakref.ref[Any]] = []
        self._saw_forward = self._saw_backward = self._watches_gradient = False
        self._evaluating = self._in_eval_mode = self._learns_in_eval_mode = False
        self._backward_id = -1
        self._is_distributed = False
        self._steps.hand_over(self)
        tracking.on_close(lambda: self.remove() if tracking.closed else self._flush())

    def remove(self) -> None:
        """Stop timing, and leave the model and the optimizer as they were."""
        if self.removed:
            return
        self.removed = True
        for module in self.watched_modules():
            stop_timing_calls(module)
        for undo in [*self.undo, self._timeline.record_steps]:
            with contextlib.suppress(Exception):  # after a CUDA error, every CUDA call raises
                undo()
        self._steps.take_back(self)

    def record_steps(self) -> None:
        self._timeline.record_steps()

    @harmless
    def _flush(self) -> None:
        """One of the handle's runs ends."""
        if self._cuda_clock and get_ident() == self.thread:
            self._cuda_clock.finish()

    def watched_modules(self) -> list[Any]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def position(self) -> tuple[int, int, str | None]:
        return self._ended_steps - self._timeline.recorded_steps, self._passed, self._named(self._phase)

    @harmless
    def enter_phase(self, name: str) -> None:
        self._mark(self._phase, self._phase, keeps_hiding=True)
        self._user_phases.append(name)

    @harmless
    def leave_phase(self) -> None:
        self._mark(self._phase, self._phase, keeps_hiding=True)
        self._user_phases.pop()

    @harmless
    def mark(self, ended: str | None, begins: str) -> None:
        """Name the time since the last mark, or with None leave it the name that it began under."""
        self._mark(ended or self._phase, begins)

    @harmless
    def watch_calls(self, module: Any) -> None:
        """Time forward and backward from the calls of a module."""
        if not any(each is module for each in self.watched_modules()):
            self._modules.append(weakref.ref(module))
        time_calls(module, self)

    @harmless
    def begin_forward(self, module: Any) -> None:
        if not self._ended_steps:
            # Given the model inside DDP, we would take the wait in DDP's broadcast for a wait for data.
            wrapper = DistributedDataParallel._get_active_ddp_module()
            if wrapper is not None and wrapper.module is module:
                self.watch_calls(wrapper)
        self._in_eval_mode = not module.training
        # A model may be trained in eval mode, which shows when its first backward pass comes.
        self._evaluating = not torch.is_grad_enabled() or (self._in_eval_mode and not self._learns_in_eval_mode)
        if self._evaluating:
            return
        ended = "data" if self._phase is OTHER else self._phase
        self._mark(ended, "broadcast" if isinstance(module, DistributedDataParallel) else "forward", hides=True)
        self._saw_forward = True

    @harmless
    def begin_inner_forward(self) -> None:
        if self._phase == "broadcast" and not self._evaluating:
            self._mark("broadcast", "forward", hides=True)

    @harmless
    def end_forward(self, output: Any) -> None:
        if self._evaluating:
            if self._phase != "forward":
                self._mark(LEFT_OUT, LEFT_OUT if self._phase is LEFT_OUT else "data")
        # Otherwise forward lasts until backward begins, as the loss is part of it.
        elif self._user_phases or self._watches_gradient or self._phase != "forward":
            self._mark("forward", "forward")
        self._backward_hook.add_to(output)

    @harmless
    def before_backward(self, loss: Any) -> None:
        """For a trainer that announces its backward pass."""
        self._saw_forward = True
        self._backward_hook.add_to(loss)

    def _on_output_gradient(self, gradients: Any) -> None:
        if not is_dynamo_compiling():
            self._begin_backward(True)

    def _on_parameter_gradient(self, parameter: Any) -> None:
        if not is_dynamo_compiling():
            self._begin_backward(False)

    @harmless
    def _begin_backward(self, is_its_start: bool) -> None:
        pass_id = torch._C._current_graph_task_id()
        if pass_id == self._backward_id:
            return
        self._backward_id, self._saw_backward = pass_id, True
        self._learns_in_eval_mode = self._in_eval_mode
        if is_its_start:
            self._mark("forward" if self._saw_forward else self._phase, "backward", hides=True)
        # Callbacks run in order when the pass ends. DDP queues its wait for the all-reduce later than this.
        _after_backward(self._end_gradients)

    @harmless
    def _end_gradients(self) -> None:
        ended = "backward" if self._saw_forward or self._phase == "backward" else "compute"
        if self._is_distributed:
            self._mark(ended, "sync", hides=True)
            _after_backward(self._end_sync)
        else:
            self._mark(ended, OTHER)

    @harmless
    def _end_sync(self) -> None:
        self._mark("sync", OTHER)

    def _begin_optimizer(self) -> None:
        self._mark(OTHER, "optimizer", hides=True)
        if not self._saw_forward:
            for module in self.watched_modules():
                time_calls(module, self)  # `module.compile()` puts its own call in the place of ours
        if not self._saw_backward and not self._watches_gradient:
            self._watch_a_gradient()

    def _watch_a_gradient(self) -> None:
        """The model's calls or outputs are out of sight, as inside a compiled function. The end of backward is not."""
        model = self._model()
        used = [each for each in model.parameters() if each.grad is not None] if model is not None else []
        if used:
            self.undo.append(used[-1].register_post_accumulate_grad_hook(self._on_parameter_gradient).remove)
            self._watches_gradient = True

    def _end_step(self, ended: str | None) -> None:
        self._mark(ended or self._phase, "data", ends_step=True)
        self._passed = 0
        self._ended_steps += 1
        self._saw_forward = self._saw_backward = False

    begin_optimizer, end_step = harmless(_begin_optimizer), harmless(_end_step)

    def _named(self, phase: str) -> str:
        return self._user_phases[-1] if len(self._user_phases) > self._hidden_user_phases else phase

    def _mark(
        self, ended: str, begins: str, *, hides: bool = False, keeps_hiding: bool = False, ends_step: bool = False
    ) -> None:
        """The innermost phase gets the time. One that `hides` is inner to the user's phases that are open by then."""
        self._add_mark((self._named(ended) if self._user_phases else ended, ends_step, perf_counter()))
        self._phase = begins
        self._passed += ended is not LEFT_OUT or begins not in ("data", LEFT_OUT)
        if not keeps_hiding:
            self._hidden_user_phases = len(self._user_phases) if hides else 0

    def _add_first_mark(self, mark: Mark) -> None:
        """Only now is the clock chosen, since a model may move after it was instrumented."""
        model = self._model()
        parameters = model.parameters() if model is not None else ()
        device = next((each.device for each in parameters if each.device.type == "cuda"), None)
        self._is_distributed, self._add_mark = is_distributed(), self._timeline.add
        if device is not None:
            self._cuda_clock = CudaClock(self._timeline.add, device)
            self._add_mark = self._cuda_clock.add
            self.undo.append(self._cuda_clock.finish)
        self._add_mark(mark)
