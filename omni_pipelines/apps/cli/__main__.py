"""Runs the `omni` command with `python -m`."""

from omni_pipelines.apps.cli import main

raise SystemExit(main())
