from a3d.cli.main import main

raise SystemExit(main())
