"""The parts of scripts/bench_drafts.py."""
