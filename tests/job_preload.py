"""Imported by the tests' fork server. It turns off the rendering of figures, which is most of a small study's time."""

from tests.studies import skip_figure_rendering

skip_figure_rendering().start()
