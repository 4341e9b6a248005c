#!/usr/bin/env bash
# Opens the dashboard, after setting up .venv if it is missing or out of date. Other arguments go to `gymdeck ui`.
#   ./run.sh --setup         only sets up
#   ./run.sh --setup --dev   with the tools that the tests need
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

TORCH=$(sed -n 's/^torch==//p' requirements.txt)
TORCH_CPU_INDEX=${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}

say() { echo "$*" >&2; }

refuse() {
    say "$*"
    exit 1
}

pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }

check_platform() {
    local elsewhere="Use a Hugging Face Space or Colab instead: see docs/deploying.md." version
    case "$(uname -s) $(uname -m)" in
    "Linux x86_64" | "Linux aarch64") ;;
    "Darwin arm64")
        version=$(sw_vers -productVersion)
        ((${version%%.*} >= 14)) || refuse "torch $TORCH needs macOS 14 or newer, and this is $version. $elsewhere"
        ;;
    Darwin*)
        if [[ "$(sysctl -n sysctl.proc_translated 2>/dev/null)" == 1 ]]; then
            refuse "This terminal runs under Rosetta, where torch has no build. Run: arch -arm64 $0"
        fi
        refuse "torch $TORCH has no build for Intel Macs. $elsewhere"
        ;;
    MINGW* | MSYS* | CYGWIN*)
        refuse "On Windows, Gymdeck runs in WSL. Run 'wsl --install' in PowerShell, and then this script inside WSL."
        ;;
    *) refuse "torch $TORCH has no build for $(uname -s) on $(uname -m). $elsewhere" ;;
    esac
}

find_python() {
    local name names=(python3.11 python3.12 python3.13 python3 python3.14 python)
    [[ -z "${PYTHON:-}" ]] || names=("$PYTHON")
    for name in "${names[@]}"; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    refuse "Gymdeck needs Python 3.11 or newer${PYTHON:+, which $PYTHON is not}. Install it, or name it: PYTHON=/path/to/python $0"
}

has_nvidia_card() { [[ "$(nvidia-smi -L 2>/dev/null)" == GPU* ]]; }

# On Linux the usual build of torch brings 3 GB of CUDA libraries, which are of no use without an NVIDIA card.
install_torch() {
    local made_venv=$1 offered python
    compgen -G ".venv/lib/python*/site-packages/torch-$TORCH*.dist-info" >/dev/null && return
    offered=" $(PIP_QUIET=0 pip index versions torch 2>/dev/null | sed -n 's/^Available versions: //p' | tr -d ,) " || true
    if [[ "$offered" != *" $TORCH"[\ +]* ]] && ! pip install --quiet --dry-run --no-deps "torch==$TORCH" >&2; then
        python=$(.venv/bin/python --version)
        # Left in place, this Python's .venv would be used again even after another was named.
        [[ -z "$made_venv" ]] || rm -rf .venv
        say "pip finds no torch $TORCH for $python on this system. If the network is fine, this Python has no torch wheel."
        refuse "Use Python 3.11, 3.12 or 3.13 (on Linux, with glibc 2.28 or newer): rm -rf .venv; PYTHON=python3.12 $0"
    fi
    if [[ "$(uname -s)" != Linux ]]; then
        pip install --no-deps "torch==$TORCH" >&2
    elif has_nvidia_card; then
        say "Found an NVIDIA card, so torch comes with its CUDA libraries (about 3 GB)."
        # With == pip would prefer a CPU build, where it is offered one.
        [[ "$offered" != *" $TORCH "* ]] || pip install --no-deps "torch===$TORCH" >&2
    elif [[ "$offered" == *" $TORCH+cpu "* ]]; then
        say "Found no NVIDIA card, so torch is the CPU build that pip is offered."
        pip install --no-deps "torch==$TORCH+cpu" >&2
    else
        say "Found no NVIDIA card, so torch is the CPU build, from $TORCH_CPU_INDEX."
        pip install --no-deps --retries 1 --index-url "$TORCH_CPU_INDEX" "torch==$TORCH+cpu" >&2 ||
            say "That failed, so the usual build is installed, with 3 GB of CUDA libraries. To avoid it, press Ctrl-C and set TORCH_CPU_INDEX to a mirror."
    fi
}

set_up() {
    local requirements=$1 python wanted made_venv=
    wanted="$(pwd -P) $(cat pyproject.toml requirements.txt "$requirements" | cksum)"
    if ! .venv/bin/python -c '' 2>/dev/null; then
        check_platform
        python=$(find_python)
        say "Creating .venv with $("$python" --version)"
        "$python" -m venv --clear .venv ||
            refuse "Python cannot create a virtual environment. On Debian or Ubuntu: apt install python3-venv"
        made_venv=yes
    fi
    if [[ "$(cat ".venv/.$requirements.done" 2>/dev/null)" != "$wanted" ]]; then
        # A .venv that was interrupted, or made by another tool, has no pip.
        pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip >/dev/null
        say "[1/3] Installing torch"
        install_torch "$made_venv"
        say "[2/3] Installing $requirements. The first time takes a few minutes."
        pip install -r "$requirements" >&2
        say "[3/3] Installing Gymdeck"
        pip install --quiet --no-deps --editable . >&2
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
