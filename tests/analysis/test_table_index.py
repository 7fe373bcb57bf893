"""The list of tables and their functions in the docstring of `brainsweep.analysis`."""

import re
from importlib import import_module

from brainsweep import analysis
from brainsweep.report.tables import TABLE_COLUMNS


def test_docstring_names_the_function_that_builds_each_table():
    entries = re.findall(r"^(\w+)\.tsv +`(\w+)\.(\w+)`$", analysis.__doc__, re.MULTILINE)
    assert {table for table, _, _ in entries} == {*TABLE_COLUMNS, "cost", "predictions", "qc"}
    for table, module_name, function_name in entries:
        assert function_name == f"build_{table}_table"
        assert callable(getattr(import_module(f"brainsweep.analysis.{module_name}"), function_name))
