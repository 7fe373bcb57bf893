"""The methods' settings: fields, validation, cost estimates and descriptions. No module here imports torch."""
