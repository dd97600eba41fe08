"""The files on disk through which a job's processes and its trackers are joined."""
