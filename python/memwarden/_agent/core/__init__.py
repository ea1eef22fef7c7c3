"""The base of the agent: its link to the watcher, requests, and hooks on the job's imports."""
