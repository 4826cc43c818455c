from omni_pipelines.cli import main

raise SystemExit(main())
