"""Convert raw scans to preprocessed volumes at the levels that `config.levels` defines."""
