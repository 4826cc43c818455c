"""The Cosmos3 pipelines and the parts they share."""
