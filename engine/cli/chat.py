"""--chat on a terminal: a conversation, whose earlier turns stay in the prefix cache."""

import sys
import time
from contextlib import closing, suppress

from engine.batch.input.row_maker import templated
from engine.cli.prompt import ThoughtPrinter, cuts, report
from engine.cli.summary import summary
from engine.console import printable, say
from engine.errors import InputError
from engine.options.call import Call
from engine.options.seeds import random_seed
from engine.runtime.config import EngineConfig
from engine.runtime.engine import Engine
from engine.runtime.request import Request
from engine.text.messages import Conversation, Message

_HELP = "Ctrl-C ends a reply, /clear starts a new chat, and Ctrl-D or /exit leaves."


def run(call: Call) -> bool:
    if call.sampling.n != 1:
        raise InputError(f"a chat on a terminal takes n=1, not n={call.sampling.n}")
    templated("", call)  # refuses a bad template before the wait for the weights
    config = EngineConfig(call.engine)
    config.check_call(call)
    seed = random_seed() if call.sampling.seed is None else call.sampling.seed
    chat = _Chat(Engine(config), call._replace(sampling=call.sampling.changed({"seed": seed})))
    _edit_lines()
    say(_HELP)
    while True:
        try:
            if (line := _ask()) == "/exit":
                break
            chat.take(line)
        except KeyboardInterrupt:  # drops what was typed
            say()
        except UnicodeDecodeError:
            say(f"error: that line is not valid {sys.stdin.encoding}")
        except EOFError:
            say()
            break
    start = time.perf_counter() - chat.busy_seconds
    say(summary(chat.engine.stats, call, config, start, seed, is_plain=False))
    return False


class _Chat:
    def __init__(self, engine: Engine, call: Call) -> None:
        self.engine, self._call, self.busy_seconds = engine, call, 0.0
        self._messages: list[Message] = []

    def take(self, line: str) -> None:
        """A message that gets no answer is forgotten."""
        if line == "/clear":
            self._messages = []
        elif line == "/help":
            say(_HELP)
        elif line:
            call, start = self._call, time.perf_counter()
            asked = [*self._messages, {"role": "user", "content": templated(line, call)}]
            chat = Conversation(asked, call.command.system, call.command.chat_options)
            request = self.engine.requests.build(chat, call.sampling)
            if request.refusal:
                say(f"error: {request.refusal}" + "; /clear starts anew" * bool(self._messages))
            elif reply := _reply(self.engine, request):
                self._messages = [*asked, {"role": "assistant", "content": reply}]
            self.busy_seconds += time.perf_counter() - start


def _ask() -> str:
    if sys.stdout.isatty():
        return input("> ").strip()
    print("> ", end="", file=sys.stderr, flush=True)  # and not into a file of the replies
    return input("").strip()


def _edit_lines() -> None:
    with suppress(ImportError):  # some builds of Python lack it, and the terminal still edits
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message


def _reply(engine: Engine, request: Request) -> str:
    """Shows it as it comes, and returns as much as was shown."""
    reply, thought = "", ThoughtPrinter()
    with suppress(KeyboardInterrupt), closing(engine.pieces(request, on_thought=thought)) as pieces:
        for piece in pieces:
            thought.end()
            reply += piece
            print(printable(piece), end="", flush=True)
    thought.end()
    print("\n", flush=True)
    if not request.unfinished:
        report(request)
        for cut in cuts(request):
            say(cut)
    return reply
