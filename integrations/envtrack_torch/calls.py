"""Sees a module's calls without leaving a trace in its copies.

Forward hooks would be pickled and deep-copied with the model, and TorchScript would try to compile them. The slot
that `Module.compile` uses is dropped from every copy by torch itself, and costs less.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

if TYPE_CHECKING:
    from envtrack_torch.passes import Forward

_SLOT = "_compiled_call_impl"
_MOST_OUTPUTS = 8


class _TimedCall:
    """Sits in a module's slot, and owns what was there before. It runs on whichever thread calls the module."""

    __slots__ = ("_forward", "_module", "_phases", "replaced")

    def __init__(self, module: Any, forward: Forward) -> None:
        self.replaced = vars(module).get(_SLOT)
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's memory until the next collection
        self._forward = forward
        self._phases = forward.phases

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """For modules that pickle their attributes by themselves, as DistributedDataParallel does."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # This runs in every step. Python calls a variable sooner than an attribute that is no method.
        reference, phases = self._module, self._phases
        module: Any = reference()
        if is_dynamo_compiling():
            return (self.replaced or module._call_impl)(*args, **kwargs)
        if module is None or get_ident() != phases.thread:
            return (self.replaced or _called_module(module)._call_impl)(*args, **kwargs)
        call = self.replaced or module._call_impl
        # A model may be trained in eval mode, which shows when its first backward pass comes.
        is_training = is_grad_enabled() and (module.training or self._forward.backward.learns_in_eval_mode)
        if is_training:
            phases.calls += 1
            if not phases.is_timed:
                return call(*args, **kwargs)
        forward = self._forward
        if not forward.begin(module, is_training):
            return call(*args, **kwargs)
        try:
            output = call(*args, **kwargs)
        finally:
            forward.in_call = False
        forward.end(output)
        return output


def _called_module(original: Any) -> Any:
    """DataParallel's replicas run on threads of their own, and share the slot with the original.

    Only the frame of torch's method that called the slot knows which of them is meant.
    """
    frame = sys._getframe(2)
    arguments = frame.f_code.co_varnames
    called = frame.f_locals.get(arguments[0]) if arguments else None
    return called if isinstance(called, torch.nn.Module) else original


def time_calls(module: Any, forward: Forward) -> None:
    if not hasattr(module, "_call_impl"):
        raise AttributeError("this torch has no Module._call_impl")
    if not isinstance(vars(module).get(_SLOT), _TimedCall):
        vars(module)[_SLOT] = _TimedCall(module, forward)


def stop_timing_calls(module: Any) -> None:
    call = vars(module).get(_SLOT)
    if isinstance(call, _TimedCall):
        if call.replaced:
            vars(module)[_SLOT] = call.replaced
        else:
            del vars(module)[_SLOT]


class BackwardHook:
    """Calls `hook` when a backward pass reaches an output.

    `Tensor.register_hook` does this too, but at half the cost of all our timing, as it makes a dictionary and a handle
    each time. Here one tensor lends its dictionary to every node. It owns that tensor, and runs on the training thread.
    """

    def __init__(self, hook: Callable[[Any], None]) -> None:
        self._hook = hook
        self._lender: Any = None

    def add_to(self, output: Any) -> None:
        for tensor in _tensors_in(output):
            if self._lender is None:  # made only here, where the guard catches what it may raise
                self._lender = torch.empty(0, device="cpu", requires_grad=True)
                self._lender.register_hook(self._hook)
            if (node := tensor.grad_fn) is not None:
                node._register_hook_dict(self._lender)


def _tensors_in(output: Any, depth: int = 3) -> list[Any]:
    """The first few tensors that take part in backward."""
    if isinstance(output, torch.Tensor):
        return [output] if output.requires_grad else []
    if not depth or not isinstance(output, list | tuple | Mapping):
        return []
    items = list(output.values()) if isinstance(output, Mapping) else output
    return [tensor for item in items[:_MOST_OUTPUTS] for tensor in _tensors_in(item, depth - 1)][:_MOST_OUTPUTS]
