"""Writes a batch's finished samples in the formats that trainers read."""
