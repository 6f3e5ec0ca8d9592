"""The `umbel` command. It imports neither torch nor Flower until a command needs them."""

import sys

from umbel.common.errors import UsageError
from umbel.common.platforms import require_supported_platform

# The check is here because Python runs this file before the commands' modules, which may import what Windows lacks.
try:
    require_supported_platform()
except UsageError as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2)
