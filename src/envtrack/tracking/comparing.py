"""The public `diff`."""

from __future__ import annotations

from collections.abc import Sequence

from envtrack.analysis.diff import Diff, compare_snapshots
from envtrack.readers.references import Reference, load


def diff(a: Reference, b: Reference | None = None, *, only: Sequence[str] = (), ignore: Sequence[str] = ()) -> Diff:
    """What changed from `a` to `b`. Each is a snapshot, a run or a reference; `b` is by default this environment.

    `only` and `ignore` take keys (`gpu.driver`), prefixes (`gpu`), globs (`var.NCCL_*`) and names of packages.
    Raises EnvtrackError if a side cannot be read.
    """
    before = load(a)
    if b is None:
        from envtrack.capture import snapshot  # a diff of two files should not pay for the probes

        b = snapshot()
    return compare_snapshots(before, load(b), _patterns(only), _patterns(ignore))


def _patterns(given: Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    return [pattern.strip() for text in texts for pattern in text.split(",")]
