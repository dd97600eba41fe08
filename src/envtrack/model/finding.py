"""What the doctor says."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    id: str
    severity: Literal["serious", "warning"]
    summary: str
    evidence: str
    cure: str
