"""A model's card: its contents, which card.json stores, and their Markdown form, which is README.md.

The report writes a card's sentences. They are plain text, in which backticks mark code.
"""

import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from brainsweep.utils.errors import CorruptFileError
from brainsweep.utils.files import write_text
from brainsweep.utils.model_layout import CARD_DATA_FILE_NAME, CARD_FILE_NAME

# The characters that start markup inside a line. An underscore between two letters or digits does not.
MARKUP_PATTERN = re.compile(r"[\\*\[\]<>&~$#]|(?<![^\W_])_|_(?![^\W_])")


class CardSection(BaseModel):
    """One section of a card, whose parts are shown in the order of these attributes.

    Attributes
    ----------
    heading
        The section's title.
    paragraphs
        Its text.
    tables
        Each table's rows of cells. The first row is the header.
    items
        The items of a list.
    """

    heading: str
    paragraphs: list[str] = []
    tables: list[list[list[str]]] = []
    items: list[str] = []


class ModelCard(BaseModel):
    """The contents of a card. The field names are the keys of card.json.

    Attributes
    ----------
    title
        The task and the configuration.
    unit
        The unit of the target, or "". A study can change it without refitting, so it is not in model.json.
    score_summary, warnings
        One sentence of `scores`, and the gravest of the `limits`, which a page of predictions shows first.
    adaptation
        What `adapt` changed, if the model is an adapted copy.
    purpose, inputs, cohort, scores, limits
        What the model predicts, from what, whom it was fitted on, how well it does, and where it may not. A model
        that was saved without a card has none of these.
    """

    title: str
    unit: str = ""
    score_summary: str = ""
    warnings: list[str] = []
    adaptation: CardSection | None = None
    purpose: CardSection | None = None
    inputs: CardSection | None = None
    cohort: CardSection | None = None
    scores: CardSection | None = None
    limits: CardSection | None = None

    @property
    def sections(self) -> list[CardSection]:
        """The sections that the card has, in the order of reading."""
        sections = [self.adaptation, self.purpose, self.inputs, self.cohort, self.scores, self.limits]
        return [section for section in sections if section]


def read_card(model_directory: Path) -> ModelCard | None:
    """Read a model's card.json, or return None if it has none. Raise CorruptFileError if the file is damaged."""
    path = model_directory / CARD_DATA_FILE_NAME
    try:
        return ModelCard.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise CorruptFileError(path) from None


def write_card(model_directory: Path, card: ModelCard) -> None:
    """Write `card` to a model's directory, as card.json and as README.md."""
    write_text(model_directory / CARD_DATA_FILE_NAME, card.model_dump_json(indent=1) + "\n")
    write_text(model_directory / CARD_FILE_NAME, format_markdown(card))


def format_markdown(card: ModelCard) -> str:
    """Format `card` as Markdown, in which a user's names stay text."""
    blocks = [f"# {_escape_text(card.title)}"]
    for section in card.sections:
        blocks.append(f"## {_escape_text(section.heading)}")
        blocks += map(_escape_text, section.paragraphs)
        blocks += map(_format_table, section.tables)
        if section.items:
            blocks.append("\n".join(f"- {_escape_text(item)}" for item in section.items))
    return "\n\n".join(blocks) + "\n"


def _format_table(rows: list[list[str]]) -> str:
    """Format a table whose first row is its header. The columns are padded, so that it can be read as plain text."""
    escaped_rows = [[_escape_text(cell).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*escaped_rows, strict=True)]
    escaped_rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in escaped_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _escape_text(text: str) -> str:
    """Put `text` on one line, and escape the markup outside its spans of code."""
    parts = []
    for index, part in enumerate(re.split(r"(`[^`]+`)", " ".join(text.split()))):
        is_code = index % 2 == 1
        parts.append(part if is_code else MARKUP_PATTERN.sub(r"\\\g<0>", part).replace("`", r"\`"))
    return "".join(parts)
