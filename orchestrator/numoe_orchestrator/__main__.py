"""python -m numoe_orchestrator is `numoe`, for those who know their Python but not where its scripts are."""

import sys

from numoe_orchestrator.cli.main import main

sys.exit(main())
