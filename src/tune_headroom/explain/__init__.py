"""The journal, and everything that is said to the user."""
