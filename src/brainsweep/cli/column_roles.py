"""Recognise what a table's column holds, and in which unit, from its normalised name."""

import re
from enum import Enum, auto
from functools import cache

from brainsweep.cohorts.column_types import is_site_column


class Role(Enum):
    """What a column holds. The members are in the order in which they are proposed as targets."""

    DIAGNOSIS = auto()
    OUTCOME = auto()  # another label that studies set out to predict, such as a tumour's grade
    AGE = auto()
    SCORE = auto()  # a clinical or cognitive scale
    UNKNOWN = auto()
    SEX = auto()
    BACKGROUND = auto()  # describes the participant, and is seldom a target: a genotype, education, a brain volume
    SITE = auto()
    TECHNICAL = auto()  # an identifier, a date, or a property of the scan


def _compile_words(*alternatives: str) -> re.Pattern[str]:
    """Compile a pattern that finds any of the regular expressions in `alternatives` as whole words."""
    return re.compile(rf"\b({'|'.join(alternatives)})\b")


_TIME_UNIT_PATTERNS = {
    "years": _compile_words("years", "yrs?", "age (in )?(year|y)", r"age\w*(years|yrs?)"),
    "months": _compile_words("months", "mos", "age (in )?(month|mo)", r"age\w*(months|mos)"),
    "weeks": _compile_words("weeks", "wks", "age (in )?(week|wk)", r"age\w*(weeks|wks)"),
    "days": _compile_words("days", "age (in )?day", r"age\w*days"),
}
# Elsewhere a time is not the unit, as in `score_12_months`.
_PERIOD_PATTERN = _compile_words(r"educ\w*", r"school\w*", "duration", "since", "delay")
# The unit is the last word, and is not the denominator of a concentration.
_PHYSICAL_UNIT_PATTERN = re.compile(r"(?<![\W_][pnmuμ]g)(?<!per)[ _(\[]+(kg|cm|mm|mm3|ml)[)\]]?$")

# These three must match a whole name without its separators, since `maternal_age` and `ethnic_group` are neither.
_AGE_PATTERN = re.compile(
    r"(pt|subject|participant|patient|interview|scan|mri|baseline|chronological|current|gestational|postmenstrual)?"
    r"age(at)?(scan|mri?|mprage|visit|session|exam|imaging|baseline|bl|entry|enroll?ment|recruitment|group|range)?"
    r"(in)?(years?|yrs?|y|months?|mos?|weeks?|wks?|days?)?"
)
_SEX_PATTERN = re.compile(
    r"(pt|subject|participant|patients?|biological|birth|demo)?(sex|gender)(id|code|atbirth)?(mf|fm)?|mf|(is)?(fe)?male"
)
_GROUP_PATTERN = re.compile(
    r"(research|study|clinical|subject|participant|patient|disease)?(group|status)|(is)?(patient|case)(control)?"
    r"|disease|disorder|condition"
)
_DIAGNOSIS_PATTERN = _compile_words(r"dx\w*", r"diagnos\w+", "diag")
_DISEASE_PATTERN = _compile_words(
    "ad", "mci", "pd", "asd", "adhd", "mdd", r"dement\w+", r"alzheimer\w*", r"parkinson\w*", "autism", "impaired",
    "schizophrenia", "psychosis", "bipolar", "depression", "epilepsy",
)  # fmt: skip
_GLOBAL_CDR_PATTERN = re.compile(r"(global)?cdr(tot|total|glob|global)?|cdglobal")
_OUTCOME_PATTERN = _compile_words(
    "outcome", "label", "target", "class", "idh", "mgmt", "grade", r"respon(der|se)", r"conver(ter|ted|sion)"
)
_SCORE_PATTERN = _compile_words(
    r"mmse\w*", "moca", r"cdr\w*", r"adas\w*", r"\w*updrs\w*", "edss", "panss", r"ados\w*", "hamd", "bdi", "[fvp]?iq",
    "fsiq",
)  # fmt: skip
_BACKGROUND_PATTERN = _compile_words(
    r"\w*apoe\w*", "apgen", "genotype", r"\w*educ\w*", "edu", "yoe", r"school\w*", "qualification", "ses", "income",
    r"socio\w*", r"occupation\w*", r"employ\w*", "race", "ptraccat", r"ethnic\w*", "ptethcat", "marital", "ptmarry",
    r"hand(ed\w*)?", "language", "country", "height", "weight", "bmi", r"smok\w+", "alcohol", r"med(ication)?s?",
    "family", r"(mat|pat)ernal", "mother", "father", r"parent\w*", "history", "blood group", "age",
    # These are measured from the scans.
    "e?tiv", "icv", "nwbv", "asf", r"vol(ume)?s?", "thickness", r"hippocamp\w+", r"ventric\w+", "wholebrain",
    "entorhinal", "fusiform", "midtemp",
)  # fmt: skip
_TECHNICAL_PATTERN = _compile_words(
    "id", "rid", "ptid", r"\w*uid", r"(exam|scan|acq|visit)?date", "(year|month|day) of birth", "birth ?(date|year)",
    "born", "dob", "yob", r"\w*stamp", "viscode", "^(visit|session|run|index|m|month|phase|delay|mr delay)$",
    "(col|orig)prot", "batch", "qc", "qa", "quality", "rater", r"field ?strength", "fldstreng", r"\w*version",
    "manufacturer", "protocol", "sequence", "(repetition|echo|inversion|acq(uisition)?) ?time", "tr", "te",
    "format", "downloaded", "description", r"notes?", r"comments?", "eye status",
)  # fmt: skip


def extract_words(column: str) -> str:
    """Replace the digits, underscores and punctuation in a column's name with single spaces between its words."""
    return re.sub(r"[\W\d_]+", " ", column).strip()


@cache
def infer_role(column: str) -> Role:
    """Return the role that the name of `column` suggests."""
    words = extract_words(column)
    letters = words.replace(" ", "")
    # The first match wins, so `age_at_diagnosis` and `diagnosis_date` are not diagnoses.
    matches = {
        Role.SITE: is_site_column(column),
        Role.AGE: _AGE_PATTERN.fullmatch(letters),
        Role.SEX: _SEX_PATTERN.fullmatch(letters),
        Role.TECHNICAL: _TECHNICAL_PATTERN.search(words),
        Role.BACKGROUND: _BACKGROUND_PATTERN.search(words),
        Role.DIAGNOSIS: get_diagnosis_rank(column) is not None,
        Role.OUTCOME: _OUTCOME_PATTERN.search(words),
        Role.SCORE: _SCORE_PATTERN.search(words),
    }
    return next((role for role, is_match in matches.items() if is_match), Role.UNKNOWN)


def get_diagnosis_rank(column: str) -> int | None:
    """Return 0 to 3, lower if the name of `column` more surely denotes the main diagnosis, or None if it does not."""
    words = extract_words(column)
    matches = [
        _DIAGNOSIS_PATTERN.search(words),
        _GROUP_PATTERN.fullmatch(words.replace(" ", "")),
        is_global_cdr(column),
        _DISEASE_PATTERN.search(words),
    ]
    return next((rank for rank, is_match in enumerate(matches) if is_match), None)


def is_global_cdr(column: str) -> bool:
    """Return whether `column` is named as the global Clinical Dementia Rating, which is 0 without impairment."""
    return bool(_GLOBAL_CDR_PATTERN.fullmatch(extract_words(column).replace(" ", "")))


def infer_unit(column: str, *, is_time: bool) -> str | None:
    """Return the unit that the name of a numeric column states, or None.

    Parameters
    ----------
    column
        The normalised name.
    is_time
        Whether the column is known to hold an age or a time to an event.
    """
    words = extract_words(column)
    if words == "interview age":  # as the NIMH Data Archive defines it
        return "months"
    if is_time or _PERIOD_PATTERN.search(words):
        time_units = [unit for unit, pattern in _TIME_UNIT_PATTERNS.items() if pattern.search(words)]
        return time_units[0] if len(time_units) == 1 else None
    unit_match = _PHYSICAL_UNIT_PATTERN.search(column)
    return unit_match[1] if unit_match else None


def normalise_unit(unit: str) -> str:
    """Return a stated unit as the report shows it: "years" for "year" or "(Years)", and most others unchanged."""
    unit = " ".join(unit.split())
    plural = unit.strip("()").casefold().removesuffix("s") + "s"
    return plural if plural in _TIME_UNIT_PATTERNS else unit
