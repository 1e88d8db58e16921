#!/bin/sh
# create_venv.sh DIRECTORY [PYTHON]: ensures that DIRECTORY is a virtual environment of PYTHON's
# version. PYTHON defaults to the interpreter that .python-version names.
set -eu
venv=$1
python=${2:-$("$(dirname "$0")/find_python.sh")}

get_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }

version=$(get_version "$python")
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
  echo "wscnet-cuda needs Python 3.12 or later, and $python is $version" >&2
  exit 1
fi

if [ ! -e "$venv/pyvenv.cfg" ]; then
  "$python" -m venv "$venv"
elif [ "$(get_version "$venv/bin/python" 2>/dev/null)" != "$version" ]; then
  # The Makefile's stamp shows that make created it. Any other environment is the user's.
  if ! ls "$venv"/.tools* >/dev/null 2>&1; then
    echo "$venv is not a Python $version environment: remove it, or set VENV to another path" >&2
    exit 1
  fi
  echo "Recreating $venv with Python $version"
  "$python" -m venv --clear "$venv"
fi
