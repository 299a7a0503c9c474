"""The parts of scripts/bench_sampler.py. scripts/bench_engine.py shares some."""
