"""The parts of scripts/bench_sampler.py."""
