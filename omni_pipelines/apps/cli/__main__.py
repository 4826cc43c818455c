from omni_pipelines.apps.cli import main

raise SystemExit(main())
