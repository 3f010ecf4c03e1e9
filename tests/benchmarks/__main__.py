"""Measures turnsync, and prints each figure beside its target as Markdown."""

import argparse
import os
import platform

from tests.benchmarks import costs, real_servers, ways_in
from tests.benchmarks.bench import Bench, table

SECTIONS = {
    "cpu": costs.cpu,
    "scale": costs.scale,
    "ways": ways_in.ways,
    "import": costs.importing,
    "memory": costs.memory,
    "rest": costs.rest,
    "corrections": real_servers.corrections,
    "connect": real_servers.connect,
    "latency": costs.latency,
}


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each figure (default 3)")
    parser.add_argument("--scale", type=float, default=1, help="shrinks sizes and waits, for a quick look")
    given = parser.parse_args(arguments)
    if unknown := set(given.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    if not (given.repeats > 0 and 0 < given.scale <= 1):
        parser.error("--repeats must be at least 1, and --scale above 0 and at most 1")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores.")
    with Bench(given.scale, given.repeats) as bench:
        for name in given.sections or SECTIONS:
            print(f"\n### {SECTIONS[name].__doc__}\n")
            for line in table(SECTIONS[name](bench)):
                print(line, flush=True)
            print(f"\nLoad average afterwards: {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    main()
