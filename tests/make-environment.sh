#!/usr/bin/env bash
# usage: make-environment.sh FOLDER [PEER]
# Brings the Python environment in FOLDER up to requirements.txt. Does nothing if it is there.
# A PEER, whose requirements clash with the rest, gets FOLDER-PEER from requirements-PEER.txt. That
# sees FOLDER's packages too, so PyTorch is installed once. If that file begins "# --no-deps", only
# what it lists is installed.
set -euo pipefail

base=$1
peer=${2:+-$2}
folder=$base$peer
pins=$(dirname "$0")/requirements$peer.txt
stamp=$folder/quench-pins.sha256
wanted=$(sha256sum <"$pins")

mkdir -p "$(dirname "$folder")"
exec 9>"$folder.lock"
flock 9

[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit

echo "making the Python environment for the tests in $folder"
if [[ $peer ]]; then
    packages='import site; print(site.getsitepackages()[0])'
    "$base/bin/python" -m venv "$folder"
    "$base/bin/python" -c "$packages" >"$("$folder/bin/python" -c "$packages")/base.pth"
elif command -v micromamba >/dev/null && [[ ! -f $folder/pyvenv.cfg ]]; then
    # conda-forge has PyTorch without CUDA, which spares gigabytes.
    action=create
    [[ -d $folder/conda-meta ]] && action=install
    micromamba "$action" --yes --quiet --prefix "$folder" --channel conda-forge \
        python=3.12 pip "pytorch=$(sed -n 's/^torch==//p' "$pins")=cpu*"
elif [[ ! -x $folder/bin/pip ]]; then
    python3 -m venv "$folder"
fi
options=(--quiet --requirement "$pins")
[[ $(<"$pins") == "# --no-deps"* ]] && options+=(--no-deps --no-compile)
PIP_ROOT_USER_ACTION=ignore "$folder/bin/python" -m pip install "${options[@]}"
echo "$wanted" >"$stamp"
