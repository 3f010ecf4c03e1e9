import pytest

from tests.benchmarks.__main__ import SECTIONS, main


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("section", SECTIONS)
def test_each_benchmark_runs_and_judges_its_figures(section, capsys):
    main([section, "--scale", "0.002", "--repeats", "1"])
    printed = capsys.readouterr().out
    assert "| met |" in printed or "| **missed** |" in printed
