"""The driver of a sweep: its plan, its record in the store, and what it shows."""
