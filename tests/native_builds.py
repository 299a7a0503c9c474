"""Builds of csrc for the tests alone, and processes that can load the sanitized ones."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SANITIZE = "TOKENRACE_SANITIZE"  # set in the processes of `run_sanitized`
_CHECKS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(arguments, folders, sanitize):
    """The library's path. It is kept in build/ until a file of these folders changes."""
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
    command += ["-O1", "-g1", *_CHECKS] if sanitize else ["-O2"]
    command += ["-Icsrc", *arguments]
    digest = hashlib.sha256(str(command).encode())
    for file in sorted(file for each in folders for file in (ROOT / each).glob("*.*")):
        digest.update(file.read_bytes())
    path = ROOT / "build" / "tests" / f"{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], cwd=ROOT, check=True)
        partial.replace(path)
    return str(path)


def run_sanitized(*arguments, capture=True):
    """Python, with ASan's runtime loaded first."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", SANITIZE: "1"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=capture,
        text=True,
    )
