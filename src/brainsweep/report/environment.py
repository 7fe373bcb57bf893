"""Create the Jinja environment that every page is rendered in."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from brainsweep.config.levels import LEVEL_DEFINITIONS, describe_steps
from brainsweep.report import formatting
from brainsweep.report.tables import group_rows
from brainsweep.tasks.base import decapitalise_label
from brainsweep.utils.text import format_truncated_list


def create_environment() -> Environment:
    """Create an environment that escapes HTML. Each filter has its function's name, and constants are in capitals."""
    environment = Environment(
        loader=PackageLoader("brainsweep.report"),
        autoescape=True,
        undefined=StrictUndefined,
        extensions=["jinja2.ext.do"],
    )
    filters = [
        decapitalise_label,
        describe_steps,
        format_truncated_list,
        formatting.format_configuration,
        formatting.format_count,
        formatting.format_duration,
        formatting.format_inline_code,
        formatting.format_number,
        formatting.format_p_relation,
        formatting.format_p_value,
        formatting.format_score_label,
        formatting.format_seconds,
        formatting.format_signed,
        formatting.format_weighted_count,
        group_rows,
    ]
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals["LEVEL_DEFINITIONS"] = LEVEL_DEFINITIONS
    return environment
