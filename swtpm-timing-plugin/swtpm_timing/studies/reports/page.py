"""A report as one HTML page, which runs no script and loads nothing."""

from pathlib import Path

import jinja2

from swtpm_timing.studies.reports import plots, ranking, tables
from swtpm_timing.studies.reports.report import Report

# Each series has two plots. Beyond this many it has only its tables, so that the page stays light.
MAX_PLOTTED = 24


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        tables=tables,
        plots=plots,
        caveat=ranking.CAVEAT,
        plotted=list(report.timelines)[:MAX_PLOTTED],
    )
