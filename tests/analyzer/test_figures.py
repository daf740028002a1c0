"""From windows to figures, and from figures to files."""

import argparse
import csv
import io
from array import array
from html.parser import HTMLParser

import numpy as np
import pytest

from trimaran.analyzer.load.summary import is_overloaded, is_steady, summarize, with_omitted
from trimaran.analyzer.load.window import Window, side_by_side
from trimaran.analyzer.load.workload import Load
from trimaran.analyzer.reports.outputs import new_report
from trimaran.analyzer.reports.page import to_html
from trimaran.analyzer.reports.table import to_csv
from trimaran.analyzer.results import Memory, Phases, Settings, Trial
from trimaran.cli.commands import bench
from trimaran.client.metadata import ModelInfo


def window(answers, latency_s=0.01, **fields):
    times = array("f", [latency_s] * answers)
    return Window(duration_s=1, latencies_s=times, service_s=times, **fields)


@pytest.mark.parametrize("is_iterative", [False, True])
def test_an_iterative_sequence_is_one_request(is_iterative):
    model = ModelInfo("", True, [], {"sequence_batching": {"iterative_sequence": is_iterative}})
    assert model.has_sequences != is_iterative


def test_a_stall_is_filled_in_at_the_mean_pace():
    assert with_omitted(np.array([1.0] * 7 + [9.0])).tolist() == [1] * 7 + [9, 7, 5, 3]
    even = np.random.default_rng(0).uniform(0.5, 1.5, 100)
    assert with_omitted(even).tolist() == even.tolist()


def test_figures_settle_when_three_windows_agree():
    assert is_steady([window(10), window(100), window(105), window(95)], Load(1), 0.1)
    assert not is_steady([window(100), window(100)], Load(1), 0.1)
    assert not is_steady([window(100), window(100), window(70)], Load(1), 0.1)
    assert not is_steady([window(100), window(100), window(100, 0.02)], Load(1), 0.1)
    assert is_steady([window(count, due=count) for count in (7, 14, 9)], Load(100, 10), 0.1)


def test_overload_is_more_than_chance():
    assert is_overloaded([window(800)] * 3, Load(100, 1000))
    assert not is_overloaded([window(8)] * 3, Load(100, 10))


def test_goodput_counts_timely_answers_and_the_tail_counts_as_latency():
    result = summarize([window(150), window(50, 0.1)], window(10, 2), Load(100, 100), 50, True)
    assert (result.throughput_per_s, result.goodput_per_s, result.latency_ms.p99) == (100, 75, 2000)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("windows", "warning"),
    [
        ([window(100, busy_s=0.95), window(100, busy_s=0.1)], "raise --processes"),
        ([window(200, due=200, late_s=1)], "sent 5.0 ms late"),
    ],
)
def test_the_generator_says_when_it_is_the_bottleneck(windows, warning):
    (given,) = summarize([side_by_side(windows)], Window(), Load(100, 200), None, True).warnings
    assert warning in given


def test_processes_share_a_load_exactly():
    assert Load(7).shares(3) == [Load(2), Load(2), Load(3)]
    assert Load(2, 90).shares(3) == [Load(1, 45)] * 2


def test_lists_of_loads(capsys):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    assert parser.parse_args(["m", "--concurrency=1:12,50:70:10"]).concurrency == [1, 2, 4, 8, 12, 50, 60, 70]
    for rate, advice in [("1,000", "write a thousand"), ("5:1", "LOW:HIGH"), ("nan", "a number"), ("1:1e6:1", "steps")]:
        with pytest.raises(SystemExit):
            parser.parse_args(["m", f"--rate={rate}"])
        assert advice in capsys.readouterr().err


def report_with(text, command):
    """The text is wherever a user's or a server's can be."""
    report = new_report(command, text, text, "http", 50)
    result = summarize([window(100)], Window(), Load(4), 50, True)
    result.errors, result.warnings = {text: 1}, [text]
    result.phases_ms, result.memory = Phases(1, 0, 8, 0, 1), Memory("model", 2**27, 0)
    report.results.append(result)
    if command == "tune":
        result.trial = report.best_trial = 1
        report.trials = [Trial(1, Settings(8, 1), result), Trial(2, Settings(8, 2), None, text)]
        report.verdict, report.diff = text, f"+{text}\n {text}\n"
    return report


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_names_stay_text_in_a_page_that_needs_nothing(command):
    name = '</title><script>alert(1)</script>"&amp;'
    page = Page(to_html(report_with(name, command)))
    assert name in page.text
    assert page.tags == Page(to_html(report_with("plain", command))).tags
    assert [tag for tag, _ in page.tags].count("svg") == 3
    assert not {"src", "href"} & {name for _, attributes in page.tags for name, _ in attributes}


@pytest.mark.parametrize("command", ["bench", "tune"])
@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1"])
def test_names_are_no_formulas(name, command):
    (row,) = csv.DictReader(io.StringIO(to_csv(report_with(name, command))))
    assert {row[column] for column in ("model", "server", "errors", "warnings")} == {f"'{name}"}
    assert (row["latency_ms.p99"], row["memory.host_bytes"]) == ("10.0", str(2**27))
