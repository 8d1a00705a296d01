"""Markdown tables, printed a line at a time."""


def header(*columns):
    line(*columns)
    line(*["---"] * len(columns))


def line(*cells):
    print("|", " | ".join(str(cell).replace("|", "/") for cell in cells), "|", flush=True)
