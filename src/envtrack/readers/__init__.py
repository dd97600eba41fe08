"""References and other tools' files, turned into snapshots and journals."""
