"""The event store: an SQLite table of events, and their audio clips."""
