"""How likely a drafted token is to be accepted, if those before it are."""

# By grade: a model's token, then a copied one after a match of 1, 2, 4, 8 and 16 tokens.
GUESSES = (0.75, 0.25, 0.45, 0.65, 0.8, 0.9)
GUESS_WEIGHT = 4  # in tokens: a draft is not dropped for its first misses
MEMORY = 64  # in tokens of one grade


def _grade(match: int, offset: int) -> int:
    """Each accepted token of a copy makes its match one longer."""
    return min((match + offset).bit_length(), len(GUESSES) - 1) if match else 0


class Acceptance:
    def __init__(self) -> None:
        self._accepted = [0.0] * len(GUESSES)
        self._judged = [0.0] * len(GUESSES)

    def chance(self, match: int, offset: int) -> float:
        grade = _grade(match, offset)
        accepted = self._accepted[grade] + GUESS_WEIGHT * GUESSES[grade]
        return accepted / (self._judged[grade] + GUESS_WEIGHT)

    def record(self, match: int, offset: int, is_accepted: bool) -> None:
        grade, kept = _grade(match, offset), 1 - 1 / MEMORY
        self._accepted[grade] = self._accepted[grade] * kept + is_accepted
        self._judged[grade] = self._judged[grade] * kept + 1

    def fade(self) -> None:
        """Lets a few new tokens outweigh all the old ones."""
        self._accepted = [count / 4 for count in self._accepted]
        self._judged = [count / 4 for count in self._judged]
