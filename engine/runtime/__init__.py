"""The engine: its config, requests, the step loop and one decode step."""
