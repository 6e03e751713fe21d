"""The record of a sweep: its files, what writes them, and what they add up to."""

from tune_headroom.journal.files import FORMAT, Journal, JournalError, Record, find, read

__all__ = ["FORMAT", "Journal", "JournalError", "Record", "find", "read"]
