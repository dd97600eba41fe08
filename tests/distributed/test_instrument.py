"""`instrument` times an unchanged loop, and changes nothing about the model."""

import copy
import gc
import io
import statistics
import threading
import time
import types
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import envtrack
from envtrack_torch import clocks, instrument
from support import processes

PAUSE_US = 20_000
PHASES = ["data", "forward", "backward", "optimizer"]


@pytest.fixture
def tracking():
    """A handle whose thread was never started, so that the test drains the steps."""
    handle = envtrack.Tracking(envtrack.Settings())
    yield handle
    handle.begin_closing("finished")


@pytest.fixture(autouse=True)
def _no_warning_from_envtrack(caplog):
    yield
    assert not [each.message for each in caplog.get_records("call") if each.name == "envtrack"]


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads wait for each other longer than a pause."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pause(*_):
    time.sleep(PAUSE_US / 1e6)


def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = net()

    def forward(self, inputs):
        return self.layers(inputs)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, steps=5, micro_batches=1, before_batch=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            before_batch()
            model(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()


def paused_phases(line):
    """Those that typically took a pause or longer. The first step has no data wait."""
    return {name for name, times in line["phases"].items() if statistics.median(t or 0 for t in times[1:]) >= PAUSE_US}


@pytest.mark.parametrize("phase", PHASES)
def test_a_delay_lands_in_its_phase(tracking, phase):
    model = net()
    optimizer = sgd(model)
    instrument(tracking, model, optimizer)
    {
        "data": lambda hook: None,
        "forward": model[1].register_forward_hook,
        "backward": model[0].weight.register_hook,
        "optimizer": optimizer.register_step_pre_hook,
    }[phase](pause)
    train(model, optimizer, before_batch=pause if phase == "data" else lambda: None)
    line = tracking.steps.drain()
    assert line["step"] == [0, 1, 2, 3, 4]
    assert list(line["phases"]) == PHASES
    assert paused_phases(line) == {phase}
    assert line["phases"]["data"][0] is None


def test_results_are_the_same_bit_for_bit(tracking):
    def outcome(timed):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())
        if timed:
            instrument(tracking, model, optimizer)
        train(model, optimizer, micro_batches=2)
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, outcome(False), outcome(True)))
    assert len(tracking.steps.drain()["step"]) == 5


def test_accumulated_batches_are_one_step(tracking):
    model = net()
    instrument(tracking, model, optimizer := sgd(model))
    train(model, optimizer, steps=2, micro_batches=3, before_batch=pause)
    line = tracking.steps.drain()
    assert line["step"] == [0, 1]
    assert line["phases"]["data"][1] >= 3 * PAUSE_US


@pytest.mark.parametrize("no_grad", [True, False])
def test_evaluation_is_no_part_of_a_step(tracking, no_grad):
    model = net()
    instrument(tracking, model, optimizer := sgd(model))
    for _ in range(5):
        train(model.train(), optimizer, steps=1)
        with torch.set_grad_enabled(not no_grad):
            for _ in range(2):
                pause()
                model.eval()(torch.randn(6, 4))
    line = tracking.steps.drain()
    assert len(line["step"]) == 5
    assert statistics.median(line["total"]) < PAUSE_US
    assert min(line["between"][1:]) >= 2 * PAUSE_US


def test_a_model_that_learns_in_eval_mode_is_timed(tracking):
    model = net().eval()
    model[1].register_forward_hook(pause)
    instrument(tracking, model, optimizer := sgd(model))
    train(model, optimizer)
    assert paused_phases(tracking.steps.drain()) == {"forward"}


def test_the_users_own_steps_are_not_counted_twice_and_their_phases_are_kept(tracking):
    model = net()
    timer = instrument(tracking, model, optimizer := sgd(model))
    for _ in range(5):
        with tracking.step():
            with tracking.phase("augment"):
                pause()
            with tracking.phase("whole pass"):
                model(torch.randn(6, 4)).sum().backward()
            optimizer.step()
    timer.remove()
    with tracking.step():
        pass
    line = tracking.steps.drain()
    assert line["step"] == [0, 1, 2, 3, 4, 5]
    assert set(line["phases"]) == {"augment", "whole pass", *PHASES}
    assert paused_phases(line) == {"augment"}


def test_a_closure_and_a_checkpoint_keep_the_phases_apart(tracking):
    model = net()
    model[1].register_forward_hook(pause)
    instrument(tracking, model, optimizer := torch.optim.LBFGS(model.parameters(), max_iter=1))

    def closure():
        loss = checkpoint(model, torch.randn(6, 4), use_reentrant=False).square().mean()
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    line = tracking.steps.drain()
    assert len(line["step"]) == 4
    assert paused_phases(line) == {"forward", "backward"}


@pytest.mark.parametrize("kind", [net, Net])
@pytest.mark.parametrize("way", ["before", "after", "in place before", "in place after", "whole pass", "optimizer"])
def test_compiling_gives_the_same_graphs_and_results(tracking, kind, way):
    def run(timed):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        model = called = kind()
        optimizer = sgd(model)
        options = {"backend": backend, "fullgraph": not (kind is net and "place" in way)}
        if timed and "before" not in way:
            instrument(tracking, model, optimizer)
        if way.startswith("in place"):
            model.compile(**options)
        elif way == "whole pass":
            called = torch.compile(lambda inputs: model(inputs) * 2, **options)
        elif way == "optimizer":
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        else:
            called = torch.compile(model, **options)
        if timed and "before" in way:
            instrument(tracking, called, optimizer)
        train(called, optimizer)
        return len(graphs), list(model.state_dict().values())

    (plain_graphs, plain), (graphs, timed) = run(False), run(True)
    assert graphs == plain_graphs
    assert all(map(torch.equal, plain, timed))
    line = tracking.steps.drain()
    assert len(line["step"]) == 5
    assert list(line["phases"]) == (["compute", "optimizer"] if way == "whole pass" else PHASES)


def test_copies_of_the_model_hold_nothing_of_envtrack(tracking):
    model = net()
    instrument(tracking, model, optimizer := sgd(model))
    train(model, optimizer, steps=2)
    saved = io.BytesIO()
    torch.save((model, optimizer), saved)
    assert b"envtrack" not in saved.getvalue()
    inputs = torch.randn(6, 4)
    expected = model.eval()(inputs)
    for other in copy.deepcopy(model), torch.jit.script(model), torch.export.export(model, (inputs,)).module():
        assert torch.equal(other(inputs), expected)
    assert tracking.steps.drain()["step"] == [0, 1]


def test_a_replica_on_another_thread_uses_its_own_weights(tracking):
    """As DataParallel makes them."""
    model = torch.nn.Linear(1, 1, bias=False)
    instrument(tracking, model, sgd(model))
    replica, outputs = model._replicate_for_data_parallel(), []
    replica.weight, replica.bias = torch.full((1, 1), 7.0), None
    thread = threading.Thread(target=lambda: outputs.append(replica(torch.ones(1)).item()))
    thread.start()
    thread.join()
    assert outputs == [7.0]


def test_the_model_is_freed_at_once_and_closing_removes_every_hook(tracking):
    model = net()
    instrument(tracking, model, optimizer := sgd(model))
    train(model, optimizer, steps=1)
    gone = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert gone() is None
    finally:
        gc.enable()
    model = net()
    instrument(tracking, model, optimizer := sgd(model))
    tracking.begin_closing("finished")
    assert vars(model).keys() == vars(net()).keys()
    assert not optimizer._optimizer_step_post_hooks
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_fault_of_ours_ends_the_timing_and_not_the_training(tracking, caplog):
    model = net()
    timer = instrument(tracking, model, optimizer := sgd(model))
    train(model, optimizer, steps=1)
    timer._add_mark = None
    train(model, optimizer)
    assert caplog.text.count("steps are no longer timed") == 1
    caplog.clear()


def test_wrong_arguments_raise_at_the_call(tracking):
    model = net()
    with pytest.raises(envtrack.EnvtrackError, match="not SGD and Sequential"):
        instrument(tracking, sgd(model), model)


def test_importing_the_package_imports_no_trainer():
    processes.python("""
        import sys
        from envtrack_torch import instrument
        assert not {"lightning", "pytorch_lightning", "transformers"} & set(sys.modules)
    """)


def test_gpu_events_are_read_only_once_they_have_passed(monkeypatch):
    """The GPU's clock is simulated: the events pass when the test says so, 10 ms apart."""
    events, recorded = [], []

    class Event:
        def __init__(self, enable_timing):
            self.passed = False

        def record(self, stream):
            self.passed, self.at_ms = False, 10 * len(events)
            events.append(self)

        def query(self):
            return self.passed

        def elapsed_time(self, later):
            assert self.passed and later.passed
            return later.at_ms - self.at_ms

    cuda = types.SimpleNamespace(Event=Event, current_stream=str, is_current_stream_capturing=lambda: False)
    monkeypatch.setattr(clocks, "torch", types.SimpleNamespace(cuda=cuda))
    timeline = clocks.Timeline(lambda total, phases, end: recorded.append((total, phases)))
    clock = clocks.CudaClock(timeline.add, "cuda:0")
    for name in [clocks.LEFT_OUT, *["forward", clocks.OTHER, "optimizer"] * 2]:
        clock.add((name, name == "optimizer", time.perf_counter()))
    timeline.record_steps()
    assert recorded == []
    for event in events[:5]:
        event.passed = True
    clock.finish()  # gives up on the rest, as on a hung GPU
    timeline.record_steps()
    assert recorded == [(pytest.approx(0.03), pytest.approx({"forward": 0.01, "optimizer": 0.01}))]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_on_a_gpu_kernels_are_timed_without_synchronising(tracking):
    model = net().cuda()
    model[1].register_forward_hook(lambda *_: torch.cuda._sleep(100_000_000))  # 40 ms or more, and no host time
    instrument(tracking, model, optimizer := sgd(model))
    inputs = torch.randn(6, 4, device="cuda")
    for step in range(8):
        model(inputs).square().mean().backward()
        optimizer.step()
        if step == 1:  # loading kernels may wait for the GPU
            torch.cuda.synchronize()
    assert not torch.cuda.current_stream().query(), "the host has waited for the GPU"
    torch.cuda.synchronize()
    tracking.begin_closing("finished")
    line = tracking.steps.drain()
    assert len(line["step"]) == 8
    assert paused_phases(line) == {"forward"}
