"""The pieces of HTML displays. Whatever comes from a server goes through `text` or `line`."""

import json
from collections.abc import Mapping
from datetime import datetime
from html import escape

from turnsync.display.text import inert, one_line

# Text keeps the page's own colour and every fill is translucent, so any theme works with no detection.
STYLE = """<style>
.turnsync{--ts:#8b949e;font-size:13px;line-height:1.5;max-width:960px;overflow-wrap:anywhere}
.turnsync .ts-working,.turnsync .ts-running{--ts:#3b82f6}
.turnsync .ts-waiting,.turnsync .ts-paused,.turnsync .ts-polling,.turnsync .ts-incomplete{--ts:#e59b0b}
.turnsync .ts-retrying{--ts:#a855f7}
.turnsync .ts-live,.turnsync .ts-completed{--ts:#22a559}
.turnsync .ts-failed,.turnsync .ts-reconnecting{--ts:#ef4444}
.turnsync .ts-badge{display:inline-block;padding:0 8px;border-radius:9px;font-size:12px;white-space:nowrap;
background:color-mix(in srgb,var(--ts) 20%,transparent)}
.turnsync .ts-badge:before{content:"";display:inline-block;width:7px;height:7px;margin:0 5px 1px 0;
border-radius:50%;background:var(--ts)}
.turnsync .ts-muted{opacity:.72}
.turnsync .ts-stale{opacity:.55}
.turnsync .ts-head{display:flex;flex-wrap:wrap;gap:2px 10px;align-items:baseline;margin:4px 0}
.turnsync .ts-text{white-space:pre-wrap;margin:3px 0}
.turnsync .ts-code{font:12px/1.45 ui-monospace,Menlo,Consolas,monospace;white-space:pre-wrap;margin:4px 0;
padding:5px 8px;border-radius:4px;background:#8882}
.turnsync .ts-name>span{flex:none}
.turnsync .ts-box{margin:6px 0;padding:3px 10px;border-left:3px solid var(--ts);border-radius:0 4px 4px 0;
background:color-mix(in srgb,var(--ts) 9%,transparent)}
.turnsync .ts-assistant{border-color:#8885;background:none}
.turnsync details{margin:3px 0}
.turnsync summary{cursor:pointer}
div.turnsync table{width:100%;margin:4px 0;border-collapse:collapse;table-layout:auto;font-size:13px;
color:inherit}
div.turnsync table tbody tr:nth-child(n){background:none}
div.turnsync table :is(th,td){padding:4px 8px;border:0;border-bottom:1px solid #8883;
text-align:left!important;vertical-align:middle;line-height:1.5}
div.turnsync table thead{border:0}
div.turnsync table th{font-size:12px;font-weight:600;white-space:nowrap}
div.turnsync table .ts-number{width:1%;text-align:right!important;white-space:nowrap;
font-variant-numeric:tabular-nums}
div.turnsync table .ts-state{width:84px}
div.turnsync table .ts-timeline{width:25%;min-width:130px}
.turnsync .ts-name{display:flex;gap:5px}
.turnsync .ts-legend .ts-head{justify-content:flex-end;padding-right:8px}
.turnsync .ts-axis{display:flex;justify-content:space-between;gap:8px;font-weight:400}
.turnsync .ts-track{position:relative;height:12px;border-radius:2px;background:#8882;overflow:hidden}
.turnsync .ts-span{position:absolute;top:0;bottom:0;min-width:2px;background:var(--ts)}
</style>"""


def root(body: str) -> str:
    # Without the last two classes, notebooks would typeset whatever stands between two dollar signs.
    return f'<div class="turnsync tex2jax_ignore mathjax_ignore">{body}</div>'


def line(value: str, limit: int = 120) -> str:
    """One escaped line, safe in an attribute too."""
    return escape(one_line(value[:limit])) + ("…" if len(value) > limit else "")


def text(value: str, limit: int, style: str = "text") -> str:
    """An escaped block. A long one loses its middle, and says so."""
    if len(value) <= limit:
        return f'<div class="ts-{style}">{escape(inert(value))}</div>'
    half = limit // 2
    gap = left_out(len(value) - 2 * half, "character")
    return text(value[:half], limit, style) + gap + text(value[-half:], limit, style)


def fields(values: Mapping[str, object], limit: int) -> str:
    """Named values, such as a tool's input. Strings keep their line breaks."""
    lines = (
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}"
        for name, value in values.items()
    )
    return text("\n".join(lines), limit, "code") if values else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def left_out(number: int, noun: str) -> str:
    return f'<div class="ts-muted">… {count(number, noun)} not shown</div>' if number > 0 else ""


def badge(word: str) -> str:
    """`word` is one of ours, such as a state, and picks the colour."""
    return f'<span class="ts-badge ts-{word}">{word.replace("_", " ")}</span>'


def muted(html: str) -> str:
    return f'<span class="ts-muted">{html}</span>' if html else ""


def head(*items: str) -> str:
    return f'<div class="ts-head">{" ".join(filter(None, items))}</div>'


def box(kind: str, body: str) -> str:
    return f'<div class="ts-box ts-{kind}">{body}</div>'


def folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>{body}</details>" if body else f"<div>{summary}</div>"


def money(cost: float) -> str:
    return "" if not cost else f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


def moment(at: datetime | None) -> str:
    return f"{at.astimezone():%Y-%m-%d %H:%M}" if at else ""


def usage(tokens: int, cost: float) -> str:
    return muted(" · ".join(filter(None, (count(tokens, "token") if tokens else "", money(cost)))))
