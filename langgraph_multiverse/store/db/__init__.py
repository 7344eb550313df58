"""SQLite and PostgreSQL behind one interface: connections, transactions and the tables."""
