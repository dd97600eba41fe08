"""A GPU's readings at the default rates, over simulated minutes: what they say, and what they cost the driver."""

import json
import shutil
from ctypes import sizeof
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from pytest import approx

from envtrack.collect.gpu.nvidia import queries
from envtrack.collect.gpu.nvidia.utilization import Utilization, are_confirmed
from envtrack.settings import Settings
from support import processes
from support.hurried_monitor import record
from support.processes import BIN, build_simulated_nvml

pytestmark = pytest.mark.usefixtures("gpus")


def test_every_window_is_complete_and_the_driver_costs_less_than_the_bare_loop():
    run = record(600, SIMNVML_GPUS=1, SIMNVML_FAULT="capped")
    assert [window.duration_s for window in run.windows] == [10] * 60
    assert len({frozenset(window.means | window.sums) for window in run.windows}) == 1
    expected = {
        "sm_activity_percentage": 20, "tensor_activity_percentage": 50, "graphics_activity_percentage": 11,
        "fp32_activity_percentage": 4, "dram_activity_percentage": 40, "other_processes_percentage": 0,
        "throttled_percentage": 0, "throttle_power_cap_percentage": 100, "xid_errors": 0, "ecc_corrected_errors": 0,
    }  # fmt: skip
    assert {name: set(run.values(f"gpu_0_{name}")) for name in expected} == {n: {v} for n, v in expected.items()}
    assert run.problems == []
    assert 0.3 < run.driver_ms_a_second < 0.4
    assert run.calls["nvmlInitWithFlags"] == 1
    assert run.calls["nvmlDeviceGetComputeRunningProcesses_v3"] < run.calls["nvmlDeviceGetPowerUsage"] / 3
    costly = {"nvmlDeviceGetPcieThroughput", "nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetProcessUtilization"}
    assert not costly & run.calls.keys()


@pytest.mark.parametrize(
    "variables",
    [{}, {"SIMNVML_BOOT_TIME": 1}, {"ENVTRACK_WINDOW": 60}, {"ENVTRACK_INTERVAL": 5}, {"ENVTRACK_INTERVAL": 0.2}],
)
def test_a_bursty_load_reads_its_true_mean_and_peak(variables):
    run = record(120, SIMNVML_FAULT="burst", **variables)
    for point in run.points:
        assert point["gpu_0_utilization_percentage"] == approx(20)
        assert point["gpu_0_utilization_peak_percentage"] == 100
    assert ("nvmlDeviceGetSamples" in run.calls) == (variables != {"ENVTRACK_INTERVAL": 0.2})
    assert run.summary["gpu_idle_total_seconds"] == approx(2 * 120 * 0.8)


def test_the_buffer_is_spared_only_while_gpm_confirms_a_steady_load():
    run = record(300, SIMNVML_GPUS=1, SIMNVML_FAULT="steady-then-burst")  # it changes in windows 9, 19 and 29
    means = run.values("gpu_0_utilization_percentage")
    assert means[:9] == means[20:29] == [11] * 9
    assert means[10:19] == approx([20] * 9)
    assert [point["gpu_0_utilization_peak_percentage"] for point in run.points[9:20]] == [100] * 11
    assert 11 <= run.calls["nvmlDeviceGetSamples"] / 2 <= 16  # pynvml calls twice


def test_without_gpm_nothing_vouches_for_polls_and_every_window_reads_the_buffer():
    assert record(100, SIMNVML_GPUS=1, SIMNVML_GPM=0).calls["nvmlDeviceGetSamples"] / 2 >= 10


@pytest.mark.parametrize(
    ("polls", "expected_mean", "verdict"),
    [([94, 96, 98], 97, True), ([0, 0], 0.02, True), ([0, 0], 2, False), ([96, 96], 93, False), ([10, 90], 50, False)],
)
def test_which_polls_may_stand_in_for_the_buffer(polls, expected_mean, verdict):
    assert are_confirmed(polls, expected_mean) == verdict


@pytest.mark.parametrize("busy", [78, 98])
def test_a_stall_that_the_polls_miss_is_found_however_far_gpm_lies_from_the_utilization(busy, clock, monkeypatch):
    """An H100 showed both: 98% for a busy time of 78%, and 96% for 98%."""
    monkeypatch.setattr(queries.Query, "ask", lambda _: 96)
    monkeypatch.setattr("envtrack.collect.gpu.nvidia.utilization._Buffer.new_values", lambda _: buffers.pop(0))
    buffers, gpm = [[96] * 50, [96] * 48 + [0] * 2], SimpleNamespace()
    utilization, means = Utilization(None, Settings(), gpm), []
    for share in (1, 1, 0.96):
        gpm.busy_percentage = busy * share
        clock.advance(10)
        means.append(utilization.of_window()["utilization_percentage"].mean)
    assert means == approx([96, 96, 96 * 0.96])


def test_steady_memory_is_read_less_often_and_each_spike_of_a_second_is_still_seen():
    run = record(600, SIMNVML_GPUS=1, SIMNVML_FAULT="spike")
    peaks = [point["gpu_0_memory_peak_megabytes"] * 1e6 / 2**30 for point in run.points]
    assert peaks[9::10] == approx([9] * 6)
    assert run.calls["nvmlDeviceGetMemoryInfo_v2"] < 0.65 * run.calls["nvmlDeviceGetPowerUsage"]


def test_memory_that_changes_is_read_at_every_interval_and_the_jobs_own_in_every_window():
    run = record(120, SIMNVML_GPUS=1, SIMNVML_FAULT="leak")
    assert run.calls["nvmlDeviceGetMemoryInfo_v2"] == run.calls["nvmlDeviceGetPowerUsage"]
    own = run.values("gpu_0_job_memory_megabytes")
    assert [later - earlier for earlier, later in pairwise(own)] == approx([10 * 2**20 / 1e6] * 11)


@pytest.mark.parametrize("jump_s", [-3600, 3600])
def test_the_buffer_is_still_read_after_its_clock_jumps(jump_s):
    assert record(40, jump_s, SIMNVML_FAULT="burst").values("gpu_0_utilization_percentage") == approx([20] * 4)


def test_a_long_window_reads_the_buffer_just_before_it_overflows():
    reads = record(600, SIMNVML_GPUS=1, ENVTRACK_WINDOW=600).calls["nvmlDeviceGetSamples"] / 2  # pynvml calls twice
    assert 600 / 14 < reads < 600 / 11


@pytest.mark.parametrize(
    ("variables", "uses_counter"), [({}, False), ({"SIMNVML_CAPABILITY": 80}, True), ({"ENVTRACK_INTERVAL": 5}, True)]
)
def test_energy_is_true_and_the_counter_is_read_only_where_power_would_miss_bursts(variables, uses_counter):
    run = record(60, SIMNVML_FAULT="burst", **variables)
    assert run.values("gpu_0_energy_joules") == approx([2000] * 6)
    assert ("nvmlDeviceGetTotalEnergyConsumption" in run.calls) == uses_counter


@pytest.mark.parametrize("old_driver", [False, True])
def test_throttling_is_reported_with_its_reason(old_driver):
    variables = {}
    if old_driver:
        library = build_simulated_nvml(Path("old").absolute(), "-DSIMNVML_OLD")
        variables = {"LD_LIBRARY_PATH": library, "SIMNVML_DRIVER": "470.1"}
    run = record(30, SIMNVML_FAULT="throttle", **variables)
    for point in run.points:
        assert point["gpu_1_throttle_thermal_percentage"] == approx(100)
        assert (point["gpu_1_temperature_celsius"], point["gpu_0_throttled_percentage"]) == (90, 0)
        assert not {"gpu_0_throttle_thermal_percentage", "gpu_1_throttle_power_cap_percentage"} & point.keys()
    assert run.summary["gpu_throttled_worst_percentage"] == approx(100)


def test_throttling_that_every_poll_misses_is_found_within_a_minute_and_then_followed():
    shares = record(150, SIMNVML_FAULT="flicker").values("gpu_1_throttled_percentage")
    assert shares[5:] == approx([20] * 10)


def test_link_rates_are_true_though_the_byte_counters_wrap():
    run = record(20, SIMNVML_FAULT="copy", SIMNVML_NVLINKS=0, ENVTRACK_METRICS="links")
    assert run.values("gpu_0_pcie_receive_megabytes_per_second") == approx([52_252 * 2**20 / 1e6] * 2)
    assert run.values("gpu_0_nvlink_receive_megabytes_per_second") == [None, None]
    assert run.problems == []


@pytest.mark.parametrize(("metrics", "problems"), [("", []), ("links", ["gpu_0: no links (not supported)"])])
def test_without_gpm_its_readings_are_absent_which_is_a_problem_only_on_request(metrics, problems):
    run = record(10, SIMNVML_GPUS=1, SIMNVML_GPM=0, ENVTRACK_METRICS=metrics)
    assert not [name for name in run.windows[0].means if "activity" in name or "per_second" in name]
    assert run.problems == problems


@pytest.mark.parametrize("fault", ["neighbour", "hidden-neighbour"])
def test_another_processs_share_of_the_gpu(fault):
    run = record(20, SIMNVML_FAULT=fault)
    assert [point["gpu_0_other_processes_percentage"] for point in run.points] == [51, 51]
    assert run.values("gpu_0_job_memory_megabytes") == [1008 * 2**20 / 1e6] * 2


@pytest.mark.parametrize("variables", [{"SIMNVML_PID": 2**22 + 9}, {"SIMNVML_FAULT": "host-pids"}])
def test_another_namespaces_pids_give_no_job_memory_and_blame_nobody(variables):
    (window,) = record(10, **variables).windows
    assert not {"gpu_0_job_memory_megabytes", "gpu_0_other_processes_percentage"} & window.means.keys()
    assert "gpu_0_memory_usage_megabytes" in window.means


@pytest.mark.parametrize("lanes", [4, 16])
def test_a_narrow_link_is_reported_once_and_only_for_a_busy_gpu(lanes):
    run = record(60, SIMNVML_GPUS=5, SIMNVML_LANES=lanes)  # only the fifth is more than half busy
    narrow = ["gpu_4: under load its PCIe link runs at generation 5 x4, of generation 5 x16"]
    assert run.problems == (narrow if lanes == 4 else [])
    assert run.calls["nvmlDeviceGetCurrPcieLinkWidth"] == (3 if lanes == 4 else 1)


@pytest.mark.parametrize(
    ("call", "layout", "field", "version"),
    [
        (queries.USED_BYTES[0], pynvml.c_nvmlMemory_v2_t, "used", pynvml.nvmlMemory_v2),
        (queries.USED_BYTES[1], pynvml.c_nvmlMemory_t, "used", None),
        (queries.CELSIUS[0], pynvml.c_nvmlTemperature_v1_t, "temperature", pynvml.nvmlTemperature_v1),
        (queries.UTILIZATION[0], pynvml.c_nvmlUtilization_t, "gpu", None),
    ],
)
def test_the_buffers_of_direct_queries_are_laid_out_as_in_nvidias_own_binding(call, layout, field, version):
    buffer = call.new_buffer()
    ours, theirs = type(buffer).value, getattr(layout, field)
    assert (sizeof(buffer), ours.offset, ours.size) == (sizeof(layout), theirs.offset, theirs.size)
    assert getattr(buffer, "version", None) == version
    assert f'"nvmlDevice{call.function}"' in Path(pynvml.__file__).read_text()


def test_readings_work_where_another_package_named_pynvml_shadows_nvidias():
    """Up to version 11, the package `pynvml` copies the names of a submodule, and keeps the library to that."""
    Path("pynvml").mkdir()
    shutil.copy(pynvml.__file__, "pynvml/nvml.py")
    Path("pynvml/__init__.py").write_text("from .nvml import *")
    printed = processes.run(BIN / "envtrack", "watch", "--json", "0.2", "1", PYTHONPATH=Path.cwd()).stdout
    assert json.loads(printed)["gpu_0_power_usage_watts"] == 100
