"""Formatting of lists, spelling suggestions and citations, for messages and for the report's methods text."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

CITATION_DELIMITER = "\0"  # never occurs in a user's text


def format_truncated_list(items: Iterable[object], limit: int = 8) -> str:
    """Join the first items with commas, and count the rest: "a, b and 3 more".

    Parameters
    ----------
    items
        The items, which are converted with `str`.
    limit
        The maximum number of items to show.

    Returns
    -------
    str
        The list, which is empty if there are no items.
    """
    texts = [str(item) for item in items]
    shown_text = ", ".join(texts[:limit])
    if len(texts) > limit:
        return f"{shown_text} and {len(texts) - limit} more"
    return shown_text


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Suggest the known name that is most similar to an unknown one, or list the known names if none is similar.

    Parameters
    ----------
    name
        The unknown name.
    known_names
        The valid names.

    Returns
    -------
    str
        A complete sentence to append to an error message.
    """
    known_names = list(known_names)
    close_matches = get_close_matches(name, known_names, n=1)
    if close_matches:
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {format_truncated_list(known_names, 20)}."


def join_with_and(items: Iterable[str], separator: str = ",") -> str:
    """Join items as an English list: "a, b and c".

    Parameters
    ----------
    items
        The words or phrases to join.
    separator
        The punctuation between items. A semicolon also precedes the "and": "a; b; and c".

    Returns
    -------
    str
        The list, which is empty if there are no items.
    """
    items = list(items)
    if len(items) <= 1:
        return "".join(items)
    conjunction = "; and " if separator == ";" else " and "
    return f"{separator} ".join(items[:-1]) + conjunction + items[-1]


def mark_citation(reference: str) -> str:
    """Wrap a bibliographic reference in delimiters, so that `resolve_citations` finds it inside a longer text.

    Parameters
    ----------
    reference
        The full reference, which starts with "Authors (year)".

    Returns
    -------
    str
        The text to insert where the citation belongs.
    """
    return f"{CITATION_DELIMITER}{reference}{CITATION_DELIMITER}"


def resolve_citations(text: str) -> tuple[str, list[str]]:
    """Replace each marked reference with "(Authors, year)", a form that survives copying into a manuscript.

    Parameters
    ----------
    text
        A text that contains results of `mark_citation`.

    Returns
    -------
    text : str
        The text with short citations.
    references : list of str
        The distinct full references, in alphabetical order.
    """
    pieces = text.split(CITATION_DELIMITER)
    references = pieces[1::2]
    pieces[1::2] = [_abbreviate_reference(reference) for reference in references]
    return "".join(pieces), sorted(set(references), key=str.casefold)


def _abbreviate_reference(reference: str) -> str:
    """Convert "Authors (year). Title." to "(Authors, year)"."""
    authors_and_year = re.sub(r" \((\d{4})\).*", r", \1", reference)
    return f"({authors_and_year})"


PREBRAIN_PAPER = mark_citation(
    "Pang et al. (2026). How much MRI preprocessing is enough? A cost–utility study for brain MRI foundation models. "
    "arXiv 2606.08164."
)
MVR_PAPER = mark_citation(
    "Ding et al. (2026). Reduce, then encode: multiscale volumetric reduction for 2D foundation models in brain MRI. "
    "arXiv 2609.35405."
)
