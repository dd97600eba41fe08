# Sourced by the other scripts: goes to the checkout, and offers a way to make and enter a virtual environment.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

enter_venv() {
    [ -x "$1/bin/python" ] || "${2:-${PYTHON:-python3}}" -m venv "$1"
    PATH="$(cd "$1" && pwd)/bin:$PATH"
    python -m pip install --quiet 'pip>=25.1' # for dependency groups
}

install() {
    python -m pip install --quiet "$@"
}
