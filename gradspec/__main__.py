from gradspec._cli.main import main

raise SystemExit(main())
