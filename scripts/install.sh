# Sourced from the project's root by the other scripts: makes and activates .venv, and installs the
# package into it with the extras in $1. PYTHON names the interpreter to make it with.
[ -x .venv/bin/pip ] || [ -x .venv/Scripts/pip ] || "${PYTHON:-python3}" -m venv .venv
if [ -d .venv/bin ]; then . .venv/bin/activate; else . .venv/Scripts/activate; fi
echo "Installing ZeroPoint with the extras $1 into .venv" >&2
pip install --quiet --editable ".[$1]"
