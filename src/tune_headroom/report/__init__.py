"""Read-only views of a journal, a machine or a settings file."""
