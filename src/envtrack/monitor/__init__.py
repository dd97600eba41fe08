"""The sampling loop, and the child process that runs it beside a trainer."""
