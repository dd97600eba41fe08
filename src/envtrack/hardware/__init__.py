"""The only readers of NVML, /proc and cgroups."""
