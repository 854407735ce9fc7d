"""Sections for a terminal or a log. Nothing is wrapped, so that each row can be found with grep."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from reports.formats.document import Section, Tone, one_line, printable

_STYLES = {
    Tone.PLAIN: "bold",
    Tone.BAD: "bold red",
    Tone.DOUBTFUL: "bold yellow",
    Tone.GOOD: "bold green",
}
_WIDEST_ALIGNED = 48


def render(sections: Sequence[Section]) -> Text:
    lines: list[Text] = []
    for section in sections:
        lines.append(Text(one_line(section.title), _STYLES[section.tone]))
        command = [f"reproduce:  {section.reproduce}"] if section.reproduce else []
        notes = (printable(note).replace("\n", r"\n") for note in (*section.notes, *command))
        lines += [Text(f"  {note}") for note in notes]
        log = (section.log or "").splitlines()
        lines += [Text(f"  | {printable(line)}", "dim") for line in log]
        if section.rows:
            header, *rows = _aligned([section.header, *section.rows])
            lines += [Text(header, "dim"), Text("\n".join(rows))]
        lines.append(Text())
    return Text("\n").join(lines[:-1])


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[one_line(cell) for cell in row] for row in table]
    widths = [
        min(max(map(cell_len, column)), _WIDEST_ALIGNED) for column in zip(*cells, strict=True)
    ]
    for row in cells:
        padded = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        yield ("  " + "  ".join(padded)).rstrip()
