import io
import re
import sys
import threading

from engine.cli import progress


def test_the_bar_shows_a_whole_burst_while_it_waits_for_the_next(monkeypatch):
    is_drawn = threading.Event()

    class Screen(io.StringIO):
        def write(self, text):
            if re.search(r"13/20 \[\d+:\d+<\d+:\d+.*, [1-9]\d* tokens/s", text):
                is_drawn.set()
            return super().write(text)

    def lines():
        yield from [b"a"] * 3
        assert is_drawn.wait(60)
        yield b"b"

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    assert b"".join(progress.with_bar(lines(), 10, 20, lambda: 1000)) == b"aaab"
    assert "14/20" in screen.getvalue().split("\r")[-1]
