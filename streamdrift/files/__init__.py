"""Reading CSV, JSON, Parquet and in-memory tables, field inference and external sorting."""
