import sys

from matrixrun.cli.main import main

sys.exit(main())
