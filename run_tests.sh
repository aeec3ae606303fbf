#!/usr/bin/env bash
# The tests, with what they need installed. Arguments go to pytest.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
also="pytest>=8 pytest-xdist>=3"
source "$here/pipeline/environment.sh"
cd "$here"
exec "$python" -m pytest "$@"
