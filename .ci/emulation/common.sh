# What the emulated platforms share. Whoever sources it has set $home, its folder under .cache/.
# Each step is kept for the next run, and done again when what it was made from changes.

tree=$home/tree # a copy of the checkout, so that the checkout keeps its own C core
mkdir -p "$home"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE # compiling the same modules in every child takes minutes
ulimit -c 0

# once NAME INPUTS COMMAND...: run the command, unless it has succeeded with these inputs before.
once() {
    local stamp=$home/$1.done inputs=$2
    shift 2
    [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ] || return 0
    rm -f "$stamp"
    "$@"
    echo "$inputs" >"$stamp"
}

digest() { cat "$@" | sha256sum; }

# wheels FOLDER UV-ARGUMENT...: uv, since pip would judge each dependency's markers by this machine.
wheels() {
    uv pip install --quiet --only-binary :all: --python "$(command -v python)" \
        --python-platform "$wheel_platform" --python-version "$python_version" --target "$@"
}

install_packages() {
    once site "$(digest pyproject.toml)" wheels "$home/site" --exact -r pyproject.toml --extra test
    local old
    old=$(python -c 'from tests.support.needs import OLD_WHEEL; print(OLD_WHEEL)')
    once old "$old" wheels "$home/old" --no-deps "$old"
}

copy_tree() {
    rm -rf "$tree"
    mkdir "$tree"
    tar -c --exclude='_core*.so' aioqnn benchmarks docs examples tests ./*.{md,py,toml} | tar -xC "$tree"
}

# build_core NAME COMPILER-ARGUMENT...: the module that setup.py builds, with the platform's `cc`.
build_core() {
    local name=$1 sources=aioqnn/_dispatch/c
    shift
    compile() {
        python -c 'import setup, sys; setup.write_glue(sys.argv[1])' "$home/glue.c" >/dev/null
        cc -DPy_LIMITED_API=0x030B0000 -I$sources $sources/*.c "$home/glue.c" "$@" -o "$home/$name"
    }
    once core "$(digest setup.py $sources/*) $*" compile "$@"
    cp "$home/$name" "$tree/aioqnn/_dispatch"
}

# run_tests PLATFORM PYTEST-ARGUMENT...: with the platform's `emulated_python`.
# Some tests measure time, and an emulator can stall, so what fails is tried once more, alone.
run_tests() {
    local pytest=(emulated_python -m pytest --emulated="$1" --timeout=600 --durations=10) status=0
    shift
    cd "$tree"
    "${pytest[@]}" "$@" || status=$?
    ((status == 1)) && [ -s .pytest_cache/v/cache/lastfailed ] || return $status
    echo "=== Trying again what failed"
    "${pytest[@]}" --last-failed "$@"
}

# build_conformance NAME COMPILER-ARGUMENT...
build_conformance() {
    local name=$1 sources=tests/conformance/src
    shift
    once conformance "$(digest $sources/* $(find tests/conformance/windows -type f)) $*" \
        cc $sources/*.c "$@" -o "$home/$name"
}
