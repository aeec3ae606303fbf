#!/usr/bin/env bash
# From the download to a submission. Stages that are up to date do nothing.
#   bash run_all.sh [--data DIR] [--recipe NAME|FILE] [--out DIR] [--set KEY=VALUE ...] [--redo STAGE[:MEMBER]]
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export SNAKECLEF_STARTED=${SNAKECLEF_STARTED:-$(date +%s)}

for flag in "$@"; do
  case $flag in -h | --help) sed -n '2,3s/^# //p' "$0" && exit ;; esac
done

# Use the active Python if it has the requirements, and otherwise make .venv.
source "$here/pipeline/environment.sh"

# One status check is faster than starting seven stages. 1 means that there is work to do, and 2 that the input is at fault.
"$python" -m snakeclef status --check "$@" && exit || [ $? = 1 ] || exit 2

# In the background, so that a SIGTERM sent to this script reaches the stage and lets it save.
stage() {
  SNAKECLEF_ONE_OF_SEVEN=1 "$python" "$here/pipeline/$1" "${@:2}" &
  trap 'kill -TERM $! 2>/dev/null; wait $!; exit 1' INT TERM
  wait $!
}

stage 01_prepare.py "$@"   # Find the tables and photos, check each photo once, print the audit.
stage 02_folds.py "$@"     # Make stratified folds that never split an observation.
stage 03_train.py "$@"     # Train each member with ELAL, on every visible GPU.
stage 04_predict.py "$@"   # Store the logits of each TTA view of the test and validation photos.
stage 05_priors.py "$@"    # Count which species occur where.
stage 06_ensemble.py "$@"  # Average over members and photos, and apply the priors, with tuned post-processing.
stage 07_submit.py "$@"    # Write submissions/<recipe>.csv, and its report.
