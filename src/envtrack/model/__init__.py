"""Frozen records. Nothing here does I/O."""
