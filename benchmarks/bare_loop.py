"""The least that envtrack's readings could cost: its calls under a steady load, with no checks, files or delivery."""

import itertools
import time

import psutil
import pynvml as nvml

GPM_METRICS = (1, 2, 5, 10, 12)


def compare_activity(older, newer):
    request = nvml.c_nvmlGpmMetricsGet_t()
    request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(GPM_METRICS)
    request.sample1, request.sample2 = older, newer
    for place, metric in enumerate(GPM_METRICS):
        request.metrics[place].metricId = metric
    nvml.nvmlGpmMetricsGet(request)


def has_gpm(gpu):
    try:
        return bool(nvml.nvmlGpmQueryDeviceSupport(gpu).isSupportedDevice)
    except nvml.NVMLError:
        return False


def main():
    nvml.nvmlInit()
    gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    activity = [
        (gpu, [nvml.nvmlGpmSampleGet(gpu, nvml.nvmlGpmSampleAlloc()) for _ in range(2)]) for gpu in gpus if has_gpm(gpu)
    ]
    for second in itertools.count(1):
        time.sleep(1)
        for gpu in gpus:
            if second % 3 == 0:
                nvml.nvmlDeviceGetUtilizationRates(gpu)
            if second % 10 in (0, 3, 6, 9):
                nvml.nvmlDeviceGetMemoryInfo(gpu)
            nvml.nvmlDeviceGetPowerUsage(gpu)
            nvml.nvmlDeviceGetTemperature(gpu, 0)
            nvml.nvmlDeviceGetClockInfo(gpu, 1)
            nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        if second % 10:
            continue
        psutil.cpu_times(), psutil.virtual_memory(), psutil.disk_io_counters(), psutil.net_io_counters()
        for gpu in gpus:
            nvml.nvmlDeviceGetFieldValues(gpu, [3, 4])
            if second % 60 == 0:
                nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                nvml.nvmlDeviceGetFieldValues(gpu, [269, 270, 271])
            if not activity:
                nvml.nvmlDeviceGetSamples(gpu, 1, 0)
        for gpu, samples in activity:
            nvml.nvmlGpmSampleGet(gpu, samples[0])
            samples.reverse()
            compare_activity(*samples)


if __name__ == "__main__":
    main()
