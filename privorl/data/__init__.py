"""Plain records: episodes, their layout, a table's schema and the limits."""
