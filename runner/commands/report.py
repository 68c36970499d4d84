"""`report DIR…`: stored records as HTML, CSV and Markdown."""

from pathlib import Path

from runner.commands.parser import Parser
from runner.errors import RunError, UsageError
from runner.present.breakdown import breakdowns
from runner.present.export import as_csv, as_markdown
from runner.present.html import as_html
from runner.records.folder import read_records, results_file, write_atomically

SUFFIXES = (".html", ".csv", ".md")


def main(arguments: list[str]) -> int:
    parser = Parser("report", "Write report.html, report.csv and report.md into the first DIR.")
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="write only this: .html, .csv or .md")
    options = parser.read(arguments)
    if options.out and options.out.suffix not in SUFFIXES:
        raise UsageError(f"--out must end in {', '.join(SUFFIXES)}")
    files = dict.fromkeys(map(results_file, options.folders))
    sweeps = [(file, list(read_records(file))) for file in files]
    records = [record for _, found in sweeps for record in found]
    if not records:
        raise UsageError(f"no records in {', '.join(options.folders)}")
    writers = {
        ".html": lambda: as_html(sweeps),
        ".csv": lambda: "\ufeff" + as_csv(records),  # Excel needs the mark to read UTF-8
        ".md": lambda: (
            as_markdown(records) + "".join(x.markdown() for file, some in sweeps for x in breakdowns(file.parent, some))
        ),
    }
    for path in [options.out] if options.out else [sweeps[0][0].with_name(f"report{suffix}") for suffix in SUFFIXES]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, [writers[path.suffix]()])
        except OSError as error:
            raise RunError(f"cannot write {path}: {error.strerror}") from None
        print(path)
    return 0
