"""Pure functions over snapshots, windows and steps."""
