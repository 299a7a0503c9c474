"""How likely a drafted token is to be accepted, if those before it are."""

GUESS_WEIGHT = 4  # in tokens: a draft is not dropped for its first misses
MEMORY = 64  # in tokens of one grade


class Acceptance:
    """`guesses` has a first guess for each grade: a match of 1 token, of 2, of 4 and so on."""

    def __init__(self, guesses: tuple[float, ...]) -> None:
        self._guesses = guesses
        self._accepted = [0.0] * len(guesses)
        self._judged = [0.0] * len(guesses)

    def chance(self, match: int, offset: int) -> float:
        grade = self._grade(match, offset)
        accepted = self._accepted[grade] + GUESS_WEIGHT * self._guesses[grade]
        return accepted / (self._judged[grade] + GUESS_WEIGHT)

    def record(self, match: int, offset: int, is_accepted: bool) -> None:
        grade, kept = self._grade(match, offset), 1 - 1 / MEMORY
        self._accepted[grade] = self._accepted[grade] * kept + is_accepted
        self._judged[grade] = self._judged[grade] * kept + 1

    def fade(self) -> None:
        """Lets a few new tokens outweigh all the old ones."""
        self._accepted = [count / 4 for count in self._accepted]
        self._judged = [count / 4 for count in self._judged]

    def _grade(self, match: int, offset: int) -> int:
        """Each accepted token of a copy makes its match one longer."""
        return min((match + offset).bit_length(), len(self._guesses)) - 1
