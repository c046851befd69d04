import sys

from fxsize.cli.main import main

sys.exit(main())
