"""Content-addressed storage on SQLite and PostgreSQL."""
