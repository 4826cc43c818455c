"""The Cosmos3 pipelines, a file for each. What they share is in the subfolders."""
