#!/usr/bin/env bash
# Opens the dashboard, after setting up .venv if it is missing or out of date. Other arguments go to `gymdeck ui`.
#   ./run.sh --setup         only sets up
#   ./run.sh --setup --dev   with the tools that the tests need
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

find_python() {
    local name
    for name in ${PYTHON:+"$PYTHON"} python3.11 python3.12 python3.13 python3 python; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "Gymdeck needs Python 3.11 or newer, and none was found. Install it, or name it: PYTHON=/path/to/python $0" >&2
    return 1
}

set_up() {
    local requirements=$1 python wanted
    if ! .venv/bin/python -c '' 2>/dev/null; then
        python=$(find_python)
        echo "Creating .venv with $("$python" --version)" >&2
        if ! "$python" -m venv --clear .venv; then
            echo "Python cannot create a virtual environment. On Debian or Ubuntu: apt install python3-venv" >&2
            return 1
        fi
    fi
    wanted="$(pwd -P) $(cat pyproject.toml requirements.txt "$requirements" | cksum)"
    if [[ "$(cat ".venv/.$requirements.done" 2>/dev/null)" != "$wanted" ]]; then
        echo "Installing $requirements. The first time takes a few minutes." >&2
        # A .venv that was interrupted, or made by another tool, has no pip.
        .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip >/dev/null
        .venv/bin/python -m pip install --disable-pip-version-check --quiet -r "$requirements" >&2
        .venv/bin/python -m pip install --disable-pip-version-check --quiet --no-deps --editable . >&2
        echo "$wanted" >".venv/.$requirements.done"
    fi
}

if [[ "${1:-}" == --setup ]]; then
    case "${*:2}" in
    "") set_up requirements.txt ;;
    --dev) set_up requirements-dev.txt ;;
    *)
        echo "--setup takes only --dev. To open the dashboard, leave --setup out." >&2
        exit 2
        ;;
    esac
    [[ $# -gt 1 ]] || echo "Ready. Run ./run.sh, or for the gymdeck command: source .venv/bin/activate" >&2
    exit 0
fi
set_up requirements.txt
exec .venv/bin/python app.py "$@"
