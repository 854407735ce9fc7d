"""Result rows from JSON or CSV files, as programs, editors and spreadsheets save them."""

from farm.importing.rows import read_runs

__all__ = ["read_runs"]
