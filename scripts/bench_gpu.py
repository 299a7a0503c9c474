"""Times the engine on a GPU beside Transformers, and beside vLLM if that is installed.

The models have Llama's shapes and random weights. It fails if a seed's text changes with the
batch, the graphs or the draft.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from bench.gpu import checkpoints
from bench.gpu.race import Race

from engine.modeling.backends.base import LoadConfig
from engine.runtime.config import step_size

COPIED_BYTES, COPIES = 1 << 30, 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=checkpoints.DRAFTS, default=["1B", "8B"], help="shapes")
    add("--sequences", nargs="+", type=int, default=[1, 64, 256], help="in a batch")
    add("--tokens", type=int, default=128, help="of each prompt, and of each output")
    add("--rounds", type=int, default=3, help="of the quick contenders; the median is shown")
    add("--folder", type=Path, help="keeps the checkpoints, 19 GB in all; None is a temporary one")
    add("--prepare", action="store_true", help="only write them, and check the kernels for them")
    args = parser.parse_args()
    if min(*args.sequences, args.rounds, args.tokens - 1) < 1:
        parser.error("--sequences and --rounds must be 1 or more, and --tokens 2 or more")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, and torch finds none")
    return args


def bandwidth() -> float:
    """Bytes read and written in a second, by a copy."""
    source, target = torch.ones(2, COPIED_BYTES, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(COPIES):
            target.copy_(source)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 2 * COPIED_BYTES * COPIES / min(times)


def prepare(models: list[str], home: Path) -> None:
    """The first-use checks run side by side, while the checkpoints are written."""
    gpu = torch.device("cuda", 0)
    load = LoadConfig(gpu, step_size=step_size(gpu, None))
    names = {*models, *map(checkpoints.DRAFTS.__getitem__, models)}
    with ThreadPoolExecutor() as pool:
        checks = pool.map(partial(checkpoints.check, load=load), names)
        for name in names:
            checkpoints.write(name, home)
        if faults := [*filter(None, checks)]:
            sys.exit(faults[0])


def main() -> None:
    args = parse_arguments()
    warnings.filterwarnings("error", category=RuntimeWarning, module="engine")  # any slower path
    with tempfile.TemporaryDirectory() as temporary:
        home = args.folder or Path(temporary)
        prepare(args.models, home)
        if args.prepare:
            return
        import triton

        copied = bandwidth()
        print(
            f"{torch.cuda.get_device_name()}, which copies {copied / 1e12:.2f} TB a second; ",
            end="",
        )
        print(f"torch {torch.__version__}; Triton {triton.__version__}; ", end="")
        print(f"Transformers {transformers.__version__}", end="")
        print("" if importlib.util.find_spec("vllm") else "; vLLM is not installed")
        races = [Race(x, home, args.sequences, args.tokens, args.rounds) for x in args.models]
        for race in races:
            race.speeds()
        for race in races:
            race.steps(copied)


if __name__ == "__main__":
    main()
