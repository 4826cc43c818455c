"""Other programs' fields and tables, as functions to our arguments."""
