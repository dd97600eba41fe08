"""attach(), its handle, and delivery to trackers."""
