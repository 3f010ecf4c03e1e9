"""Splitting long text into messages."""


def pages(text: str, limit: int = 4096) -> list[str]:
    """Split at paragraphs, else lines, else words. No page is blank, and only white space is dropped.

    `limit` counts UTF-16 units, as chat platforms do, so most emoji count twice.
    Appending to the text never changes a page that is already followed by another.
    """
    if limit < 2:
        raise ValueError(f"limit must be 2 or more, not {limit!r}.")
    found, start = [], 0
    while start < len(text):
        page = _fitting(text[start : start + limit], limit)
        if start + len(page) < len(text):
            page = page[: _break(page)]
        start += len(page)
        found.append(page.lstrip("\n").rstrip())
    return list(filter(None, found))


def _fitting(text: str, limit: int) -> str:
    while (excess := len(text.encode("utf-16-le", "surrogatepass")) // 2 - limit) > 0:
        text = text[: -max(1, excess // 2)]
    return text


def _break(page: str) -> int:
    for gap in ("\n\n", "\n", " "):
        if (position := page.rfind(gap, len(page) // 2)) >= 0:
            return position + len(gap)
    return len(page)
