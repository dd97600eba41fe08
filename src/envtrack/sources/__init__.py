"""Built-in plugins that sample GPUs, the host and the process tree."""
