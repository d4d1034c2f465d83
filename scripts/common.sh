# Functions shared by the scripts in this directory, which source this file from the repository root.

PYTHON_VERSION=$(<.python-version)
# Holds uv and the Python interpreter, on machines where they had to be downloaded.
TOOLS_DIRECTORY=$PWD/.tools
# Trust the same certificate authorities as pip does, which a TLS proxy or a private index needs.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1}

# Succeed if the interpreter $1 is CPython $PYTHON_VERSION with the GIL, which is the build that the wheels are for.
is_required_python() {
    "$1" -c 'import sys, sysconfig; sys.exit(not sysconfig.get_config_var("SOABI").startswith(sys.argv[1]))' \
        "cpython-${PYTHON_VERSION/./}-" 2>/dev/null
}

# Print the path of micromamba, mamba or conda. Fail if none is installed.
find_conda() {
    command -v micromamba || command -v mamba || command -v conda
}

# Install the packages $2... from conda-forge into the prefix $1.
install_from_conda_forge() {
    local prefix=$1 subcommand=create
    shift
    [ -d "$prefix/conda-meta" ] && subcommand=install
    "$(find_conda)" "$subcommand" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# Run uv, first installing it into $TOOLS_DIRECTORY if it is not on PATH.
run_uv() {
    local uv
    if ! uv=$(command -v uv || command -v "$TOOLS_DIRECTORY/uv/bin/uv"); then
        uv=$TOOLS_DIRECTORY/uv/bin/uv
        # Inside the repository, pyenv's python3 follows .python-version, and fails if that version is not installed.
        (cd / && python3 -m venv "$TOOLS_DIRECTORY/uv") >&2 || return
        "$TOOLS_DIRECTORY/uv/bin/pip" install --quiet uv >&2 || return
    fi
    "$uv" "$@"
}

# Run `pip install $2...` in the virtual environment $1. uv is faster, so it is used where it is on PATH.
install_packages() {
    local python=$1/bin/python
    shift
    if command -v uv >/dev/null; then
        uv pip install --quiet --python "$python" "$@"
    else
        "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip --default-pip >/dev/null
        "$python" -m pip install --quiet "$@"
    fi
}
