#!/usr/bin/env bash
# Runs the tests, after setting up .venv if needed. Arguments go to pytest: ./test.sh tests/training/report -x
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
./run.sh --setup --dev

# Two workers with a thread each. A file's tests stay together, since they share servers and models.
if [[ $# -eq 0 ]]; then
    set -- -n 2 --dist loadfile
fi
# The tests start many processes, each of which would otherwise compile our code again.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}" PATH="$PWD/.venv/bin:$PATH"
exec .venv/bin/python -m pytest "$@"
