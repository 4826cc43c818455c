"""Programs that are built on the pipelines: the command line, batches, the demo and the step-cache tuner."""
