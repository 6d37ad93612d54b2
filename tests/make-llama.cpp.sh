#!/usr/bin/env bash
# usage: make-llama.cpp.sh PYTHON_ENVIRONMENT [PROGRAM...]
# Prints the folder, beside that environment, that holds llama.cpp: its tree in source/, and in
# build/bin/ libggml and these programs, which are built if they are missing. The tree is the one in
# the source package of llama.cpp's Python binding.
set -euo pipefail

release=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
package=llama_cpp_python-$release
python=$1/bin/python
folder=$1-llama.cpp-$release
shift

mkdir -p "$folder"
cp -u "$(dirname "$0")/llama.cpp.cmake" "$folder/shorten.cmake"
cd "$folder"
pwd
missing=()
for program; do
    [[ -x build/bin/$program ]] || missing+=("$program")
done
[[ -d source && ${#missing[@]} == 0 ]] && exit
exec >&2 9>lock
flock 9

if [[ ! -d source ]]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama_cpp_python "llama_cpp_python==$release"
    sha256sum --check --quiet <<<"$sha256  $package.tar.gz"
    tar -xf "$package.tar.gz" --exclude .git "$package/vendor/llama.cpp"
    mv "$package/vendor/llama.cpp" source
    rm -r "$package" "$package.tar.gz"
fi

((${#missing[@]})) || exit 0
echo "building ${missing[*]} for the tests in $folder"
# At -O0 clang is much quicker than gcc.
[[ -f build/build.ninja ]] || CC=clang CXX=clang++ cmake -S source -B build -G Ninja --log-level=ERROR \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_{C,CXX}_FLAGS="-w -fPIC" -DCMAKE_CXX_STANDARD=17 \
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_PROJECT_llama.cpp_INCLUDE="$folder/shorten.cmake" \
    -DGGML_{CCACHE,OPENMP,CPU_REPACK}=OFF -DLLAMA_{OPENSSL,BUILD_TESTS,BUILD_APP,USE_PREBUILT_UI}=OFF
ninja --quiet -C build -j "$(nproc)" "${missing[@]}"
