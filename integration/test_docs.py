"""Runs the manual's Python snippets, in the order in which a reader meets them."""

import re
from pathlib import Path

from tune_headroom.terminal import logger

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_the_snippets_run(cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("headroom.yaml").write_text(snippets(ROOT / "docs/settings.md", "yaml")[0])
    names = {"__name__": "readme"}
    [first] = snippets(PAGES[0], "python")
    exec(first, names)
    results = names["results"]
    assert results.get_best_result().config == {"mib": 200}
    said = re.findall(r"^tune-headroom: (\S+ \S+)", capsys.readouterr().out, re.M)
    assert said == ["trials may", "2 trials"]

    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    for page in PAGES[1:]:
        for snippet in snippets(page, "python"):
            known = {"path": results.experiment_path, "trainable": names["train"]}
            exec(compile(snippet, str(page), "exec"), {**names, **known})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
