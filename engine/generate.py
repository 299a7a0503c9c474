"""python -m engine.generate"""

from engine.cli.generate import main
from engine.console import start

if __name__ == "__main__":
    start(main)
