"""The recipe that trains the built-in `mini` checkpoint. See README.md in this folder."""
