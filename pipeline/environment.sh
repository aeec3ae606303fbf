# Sourced by run_all.sh and run_tests.sh, which set $here. It sets $python: the active Python if it has the
# requirements (Kaggle, Colab, a cluster module) and the packages named in $also, and otherwise .venv's.
has_requirements() { "$1" "$here/pipeline/has_requirements.py" ${also:-} 2>/dev/null; }

export PYTHONPATH="$here/pipeline${PYTHONPATH:+:$PYTHONPATH}"
python=$(command -v python || command -v python3)
if ! has_requirements "$python"; then
  if ! has_requirements "$here/.venv/bin/python"; then
    if [ ! -x "$here/.venv/bin/pip" ]; then
      "$python" -c 'import sys; sys.exit("snakeclef needs Python 3.11 or later." if sys.version_info < (3, 11) else 0)'
      # A torch that is already there may be built for this machine's CUDA, so .venv borrows it.
      borrow=$("$python" -c 'import importlib.util as u; print("--system-site-packages" * bool(u.find_spec("torchvision")))')
      "$python" -m venv $borrow "$here/.venv"
    fi
    echo "Installing the requirements into $here/.venv. This takes a few minutes, once."
    "$here/.venv/bin/python" -m pip install --quiet --editable "$here" ${also:-}
  fi
  python=$here/.venv/bin/python
fi
