"""Tables as Markdown."""


def markdown(lines: list[list[str]]) -> str:
    """Without the rows and columns that have only a heading."""
    lines = [line for line in lines if any(line[1:])]
    columns = [column for column in zip(*lines) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [[text.ljust(width) for text, width in zip(line, widths)] for line in zip(*columns)]
    padded[1:1] = [["-" * width for width in widths]] if padded else []
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
