from dflash2.cli import main

raise SystemExit(main())
