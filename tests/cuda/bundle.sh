#!/usr/bin/env bash
# usage: tests/cuda/bundle.sh [BUILD [ARCHIVE]]
# Packs the program, its shared libraries, the kernels' source and try-cards.sh, for a machine that
# has only a card, its driver, cuBLAS and cuSOLVER. WHEELS may name a folder of wheels to bring.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
build=${1:-$here/../../build}
archive=${2:-$build/quench-cards.tar.gz}
most_bytes=$((64 << 20))

fail() {
    printf 'bundle.sh: %s\n' "$*" >&2
    exit 1
}

[[ -x $build/quench ]] || fail "there is no $build/quench: run ./bootstrap build"
grep -q 'HAVE_CUDA=1' "$build/Makefile" ||
    fail "$build has no CUDA backend: run ./bootstrap build --with-cuda"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/quench-cards
mkdir -p "$bundle/lib" "$bundle/libc"
strip -o "$bundle/quench" "$build/quench"
cp "$here/try-cards.sh" "$here/../../LICENSE" "$here/../bench/peers/llm_compressor.py" "$bundle"
mkdir "$bundle/source"
(cd "$here/../.." && cp --parents kernels/*.h kernels/cuda/*.{h,cu,cuh} engine/quench.h \
    engine/base/*.h "$bundle/source")
[[ -z ${WHEELS-} ]] || { mkdir "$bundle/wheels" && cp "$WHEELS"/*.whl "$bundle/wheels"; }

# The C library goes apart, for machines whose own is too old. NVIDIA's libraries need more of it.
for library in $(ldd "$build/quench" | grep -o '/[^ ]*'); do
    case ${library##*/} in
    ld-*) cp -L "$library" "$bundle/libc/loader" ;;
    libc.so.*) system=${library%/*} ;&
    libm.so.* | libresolv.so.* | libgcc_s.so.* | libstdc++.so.*)
        cp -L "$library" "$bundle/libc"
        ;;
    *) cp -L "$library" "$bundle/lib" ;;
    esac
done
cp -L "$system"/{libdl.so.2,libpthread.so.0,librt.so.1,libstdc++.so.6} "$bundle/libc"

tar -C "$work" -c quench-cards | gzip -1 >"$work/archive"
bytes=$(stat -c %s "$work/archive")
((bytes < most_bytes)) || fail "the bundle would take $((bytes >> 20)) MiB, and the limit is 64"
mv "$work/archive" "$archive"
echo "$archive: $((bytes >> 20)) MiB. Unpack it beside the card, and run quench-cards/try-cards.sh"
