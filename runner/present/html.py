"""The report: one HTML file that holds its data, its scripts and Plotly."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from plotly.offline import get_plotlyjs

from runner.present.page_data import Sweep, page_data

PAGE = Path(__file__).parent / "page"
SCRIPTS = "common details rows breakdown overview charts scaling tuning launches roofline trust table main"


def as_html(sweeps: Sequence[Sweep]) -> str:
    parts = {
        "STYLE": (PAGE / "report.css").read_text(encoding="utf-8"),
        "PLOTLY": get_plotlyjs(),
        "SCRIPT": "\n".join((PAGE / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS.split()),
        "DATA": json.dumps(page_data(sweeps)).replace("<", "\\u003c"),  # so that no name can close the script element
    }
    return re.sub(
        r"@(STYLE|PLOTLY|SCRIPT|DATA)@", lambda slot: parts[slot[1]], (PAGE / "report.html").read_text(encoding="utf-8")
    )
