"""Finds the setting at which llama.cpp drafts fastest."""

from collections.abc import Sequence

from bench.common import table
from bench.drafts import contest
from bench.drafts.figures import accepted_share, speed
from bench.drafts.llama_server import Server, Setting
from bench.engine.job import Job
from bench.engine.race import Lap

SETTINGS = [
    *(Setting(tokens) for tokens in (2, 3, 5, 7)),
    Setting(7, 0.3),
    Setting(3, 0, "greedy"),
    Setting(7, 0.4, "greedy"),
    Setting(15, 0.7, "greedy"),
]
FINALISTS, JOBS = 3, 3


def best(server: Server, warm_up: Job, jobs: Sequence[Job]) -> Setting:
    """All run a few jobs, the fastest a few more, and the winner those with no flash attention."""
    laps: dict[Setting, list[Lap]] = {}

    def fastest(settings: Sequence[Setting], chosen: Sequence[Job]) -> list[Setting]:
        for setting in settings:
            with server.running(setting) as generate:
                generate(warm_up)
                laps.setdefault(setting, []).extend(contest.lap(generate, job) for job in chosen)
        return sorted(settings, key=lambda setting: -speed(laps[setting]))

    finalists = fastest(SETTINGS, jobs[:JOBS])[:FINALISTS]
    winner = fastest(finalists[::-1], jobs[JOBS : 2 * JOBS])[0]
    other = winner._replace(flash_attention="off")
    fastest([other], jobs[: 2 * JOBS])
    winner = max(winner, other, key=lambda setting: speed(laps[setting]))
    table.begin("llama.cpp's trial.", "setting", "prompts", "tokens a second", "drafts accepted")
    for setting, each in laps.items():
        table.line(str(setting), str(len(each)), speed(each), accepted_share(each))
    print(f"\nIt races with {winner}.\n")
    return winner
