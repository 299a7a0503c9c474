"""Markdown tables, printed a line at a time so that a long run shows its progress."""


def begin(caption: str, *columns: str) -> None:
    print(f"{caption}\n")
    line(*columns)
    print("|" + "---|" * len(columns))


def line(*cells: str | float) -> None:
    texts = [cell.replace("|", "/") if isinstance(cell, str) else figure(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def figure(value: float) -> str:
    """Three digits, or the whole number if it has more."""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
