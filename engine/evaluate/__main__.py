from engine.console import start
from engine.evaluate.command import main

if __name__ == "__main__":
    start(main)
