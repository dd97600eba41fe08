from pathlib import Path

import pytest

from envtrack.collect.host.cgroups import Cgroup
from envtrack.collect.host.sources import Host

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "proc/self/mountinfo": "30 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/step/memory.events": "oom 3\noom_kill 2\n",
    "sys/fs/cgroup/job/memory.max": GIB,
    "sys/fs/cgroup/job/memory.current": GIB // 2,
    "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {GIB // 4}\n",
    "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/job/cpu.stat": "usage_usec 3000000\nnr_periods 100\nnr_throttled 10\n",
}
V1_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
    "proc/self/mountinfo": "1 1 0:2 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "2 1 0:3 /docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB // 2,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 4}\n",
    "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/cpu/cpuacct.usage": 3 * 10**9,
    "sys/fs/cgroup/cpu/cpu.stat": "nr_periods 100\nnr_throttled 10\n",
}


def cgroup(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(content))
    return Cgroup(root=str(Path.cwd()))


@pytest.mark.parametrize("files", [V2, V1_CONTAINER])
def test_limits_and_counters(files):
    group = cgroup(files)
    assert (group.memory_limit_bytes, group.memory_used_bytes(), group.oom_kills()) == (GIB, GIB // 4, 2)
    assert (group.quota_cores, group.cpu_used_s(), group.cpu_periods()) == (0.5, 3, (100, 10))


@pytest.mark.parametrize(
    "files",
    [
        {},
        {**V2, "sys/fs/cgroup/job/memory.max": "max", "sys/fs/cgroup/job/cpu.max": "garbage"},
        {
            **V1_CONTAINER,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
        },
    ],
)
def test_no_limit_is_none(files):
    group = cgroup(files)
    assert group.memory_limit_bytes is group.quota_cores is group.cpu_periods() is group.memory_used_bytes() is None


def test_percentages_are_of_the_containers_limits(clock):
    host = Host(cgroup(V2))
    assert host.cpu() == host.out_of_memory() == {}
    clock.advance(10)
    cgroup({
        "sys/fs/cgroup/job/cpu.stat": "usage_usec 7000000\nnr_periods 200\nnr_throttled 40\n",
        "sys/fs/cgroup/job/step/memory.events": "oom_kill 3\n",
    })  # fmt: skip
    assert host.cpu() == pytest.approx({"cpu_utilization_percentage": 80, "cpu_throttled_percentage": 30})
    host.poll_memory()
    assert host.memory()["system_memory_usage_percentage"] == (25, 25, 25)
    assert "lack of memory" in str(host.out_of_memory()[""])


def test_an_idle_window_and_a_very_short_one_have_their_figures_too(clock):
    host = Host(cgroup(V2))
    host.cpu()
    clock.advance(10)
    assert host.cpu() == {"cpu_utilization_percentage": 0, "cpu_throttled_percentage": 0}
    clock.advance(10)
    cgroup({"sys/fs/cgroup/job/cpu.stat": "usage_usec 7000000\nnr_periods 200\nnr_throttled 40\n"})
    busy = host.cpu()
    clock.advance(0.01)
    assert host.cpu() == busy == pytest.approx({"cpu_utilization_percentage": 80, "cpu_throttled_percentage": 30})
