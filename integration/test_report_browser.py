"""The report in headless Chromium, used as a reader would use it."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.journal.journals import FORMAT_1, MARKUP, Script, busy_sweep
from tune_headroom.report.page import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,900",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
PRELUDE = """<script>
const faults = [];
addEventListener("error", (event) => faults.push(event.message), true);
addEventListener("securitypolicyviolation", (event) => faults.push(event.blockedURI));
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((node) => node.textContent);
</script>"""


@pytest.fixture
def browse(tmp_path):
    """Opens a folder's report, runs `actions` in it, and gives what they return."""

    def browse(folder, actions):
        page = Path(write_report(folder, tmp_path / "report.html"))
        finale = f"""<script>addEventListener("load", () => {{
            const seen = (() => {{ {actions} }})();
            document.documentElement.textContent = JSON.stringify({{seen, faults}});
        }});</script>"""
        text = page.read_text("utf-8").replace("<head>", f"<head>{PRELUDE}", 1)
        page.write_text(text + finale, "utf-8")
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        command = [CHROMIUM, *FLAGS, profile, "--dump-dom", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
        outcome = re.search(r"<html[^>]*>(\{.*\})</html>", dom.decode())
        assert outcome, "the actions raised an error"
        outcome = json.loads(html.unescape(outcome[1]))
        assert outcome["faults"] == []
        return outcome["seen"]

    return browse


def test_markup_stays_text_everywhere(browse, tmp_path):
    seen = browse(
        busy_sweep(30, MARKUP).save(tmp_path / "<b>sweep"),
        """all(".trial")[0].click();
        Plotly.Fx.hover(all(".pool .chart")[0], [{curveNumber: 0, pointNumber: 1}]);
        return {
            title: document.title, elements: all("body img, body a").length,
            name: texts(".trial td")[0], story: texts(".story")[0], hover: texts(".hovertext")[0],
            drivers: texts("figcaption b"), note: texts(".notes li")[0], axes: texts(".xtitle"),
        };""",
    )
    assert seen["title"].startswith("<b>sweep")
    assert seen["elements"] == 0
    assert seen["name"] == f"train_t00000{MARKUP}"
    assert f"width{MARKUP}=" in seen["story"]
    assert f"train_t00000{MARKUP}" in seen["hover"]
    assert f"db{MARKUP} (outside the sweep)" in seen["hover"]
    assert seen["drivers"][1:] == [f"width{MARKUP}", "optimizer"]
    assert seen["axes"][1].startswith("width</script>")
    assert seen["note"].endswith(MARKUP)


@pytest.mark.slow
def test_ten_thousand_trials_can_be_paged_sorted_and_searched(browse, tmp_path):
    script = busy_sweep(10_000)
    seen = browse(
        script.save(tmp_path / "sweep"),
        """const seen = {charts: all(".js-plotly-plot").length};
        const drawn = all(".pool .js-fill").filter((path) => path.getBBox().height);
        seen.colours = new Set(drawn.map((path) => path.style.fill)).size;
        all("#next")[0].click();
        seen.range = texts("#range")[0];
        all("th button").find((button) => button.textContent === "Peak").click();
        seen.largest = texts(".trial td")[0];
        all("#search")[0].value = "T09999";
        all("#search")[0].dispatchEvent(new Event("input"));
        return {...seen, found: texts(".trial td:first-child")};""",
    )
    ends = (record for record in script.records if record["event"] == "end")
    largest = max(ends, key=lambda record: record["peaks"]["host"])
    assert seen == {
        "charts": 4,
        "colours": 10,
        "range": "26 to 50 of 10000",
        "largest": f"train_{largest['trial']}",
        "found": ["train_t09999"],
    }


def test_a_restored_sweep_shows_its_holds_and_stops_with_reasons(browse):
    titles, labels = browse(
        FORMAT_1,
        """return [all(".bar .held, .bar .mark").map((node) => node.title),
                   texts(".shape-label-text")];""",
    )
    assert titles == [
        "1.0 s, held: it is growing",
        "back in the queue: the limit was reached",
        "too large: it needs more than 2.00 GiB of host memory",
    ]
    assert labels == ["restored"]


def test_a_sweep_that_has_only_begun(browse, tmp_path):
    assert browse(Script().save(tmp_path / "sweep"), 'return texts("#range");') == ["No trials"]
