# Sourced by ./run and ./test, which set $root. Makes .venv, and keeps it in step with the checkout.
venv="$root/.venv"

# install NAME PIP-ARGUMENTS...: runs pip unless it has already run under this name on these sources.
install() {
    stamp="$venv/installed-$1"
    shift
    # An editable install records where each module is, so their names count too.
    sources=$(cd "$root" && pwd && find src -name '*.py' | sort | cksum &&
        find CMakeLists.txt constraints.txt pyproject.toml csrc -type f | sort | xargs cat | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$sources" ] && return

    if [ ! -x "$venv/bin/pip" ]; then
        python=${PYTHON:-python3}
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "error: dflash2 needs Python 3.11 or newer. Install it, or name it in the variable PYTHON." >&2
            exit 1
        fi
        "$python" -m venv "$venv" >&2
    fi
    echo "Installing into $venv. The first time takes a few minutes: $venv/install.log shows how far it is." >&2
    if ! (cd "$root" && "$venv/bin/python" -m pip install -c constraints.txt "$@") >"$venv/install.log" 2>&1; then
        tail -n 20 "$venv/install.log" >&2
        echo "error: The installation failed. All of pip's output is in $venv/install.log." >&2
        exit 1
    fi
    echo "$sources" >"$stamp"
}
