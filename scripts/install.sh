# Sourced from the project's root by the other scripts: makes and activates .venv, and installs the
# package into it with the extras in $1. PYTHON names the interpreter to make it with.
case $OSTYPE in msys* | cygwin*) bin=.venv/Scripts ;; *) bin=.venv/bin ;; esac
[ -x $bin/pip ] || "${PYTHON:-python3}" -m venv .venv
. $bin/activate
echo "Installing ZeroPoint with the extras $1 into .venv" >&2
pip install --quiet --editable ".[$1]"
