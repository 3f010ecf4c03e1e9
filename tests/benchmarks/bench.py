"""Runs probes against the load server, and words their results."""

import json
import subprocess
from dataclasses import dataclass
from statistics import median

from tests.benchmarks import environments, load


@dataclass(frozen=True)
class Row:
    measure: str
    figure: str
    target: str = ""
    met: bool | None = None


def table(rows):
    yield "| Measure | Figure | Target | Result |\n|---|---|---|---|"
    for row in rows:
        result = {True: "met", False: "**missed**", None: ""}[row.met]
        yield f"| {row.measure} | {row.figure} | {row.target} | {result} |"


def duration(seconds):
    scale, unit = next(each for each in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "")) if seconds >= each[0])
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}" if scale else "0 s"


def at_most(measure, ours, theirs, limit, what):
    figure = f"{duration(ours)} against {duration(theirs)}: {ours / theirs:.2f}x"
    return Row(measure, figure, f"at most {limit:g}x {what}", ours <= limit * theirs)


def less_by(measure, ours, theirs, factor, what):
    figure = f"{duration(ours)} against {duration(theirs)}: {theirs / ours:.2f}x less"
    return Row(measure, figure, f"at least {factor:g}x less than {what}", ours * factor <= theirs)


class Bench:
    """`scale` shrinks every size and wait. Each figure is the median of `repeats` runs."""

    def __init__(self, scale, repeats):
        self.scale, self.repeats = scale, repeats

    def __enter__(self):
        command = [environments.WITH_EXTRAS, "-m", "tests.benchmarks.load_server"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(command, env=environments.variables(), **pipes)
        self.url = self._server.stdout.readline().strip()
        return self

    def __exit__(self, *exception):
        self._server.communicate()

    def size(self, full, least=1):
        return max(least, round(full * self.scale))

    def python(self, python, *arguments):
        done = subprocess.run(
            [python, *arguments], env=environments.variables(), stdout=subprocess.PIPE, text=True, check=True
        )
        return json.loads(done.stdout)

    def probe(self, name, stage=None, *, python=None, module="probes", **arguments):
        """A function that runs the probe once, in a base install by default, and returns its figures."""

        def run():
            load.order(self.url, "stage", **(stage or {}))
            given = json.dumps({"url": self.url, **arguments})
            return self.python(python or environments.base(), "-m", f"tests.benchmarks.{module}", name, given)

        return run

    def side_by_side(self, *runs, times=1):
        """The median figures of each. They take turns, so that a busy moment weighs on all alike."""
        rounds = [[run() for run in runs] for _ in range(times * self.repeats)]
        return [
            {name: median(each[name] for each in results) for name in results[0]}
            for results in zip(*rounds, strict=True)
        ]

    def cpu(self, *runs):
        return [figures["cpu"] for figures in self.side_by_side(*runs)]
