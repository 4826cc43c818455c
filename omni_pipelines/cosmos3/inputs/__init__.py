"""From a call's arguments to what the model reads: checks, recipes, prompt formats."""
