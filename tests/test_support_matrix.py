"""The manual's support matrix is what the rules say today."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_page_holds_exactly_what_the_script_prints(capsys):
    runpy.run_path(str(ROOT / "scripts/support_matrix.py"), run_name="__main__")
    paragraphs = (ROOT / "docs/support.md").read_text(encoding="utf-8").split("\n\n")
    tables = [each + "\n" for each in paragraphs if each.startswith("| Family |")]
    assert tables == [capsys.readouterr().out], "paste in the output of scripts/support_matrix.py"
