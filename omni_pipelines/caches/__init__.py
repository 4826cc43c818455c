"""Work that need not be done again: text across calls (sessions), and steps within a call (step caches)."""
