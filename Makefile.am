# Each folder lists its own files in a build.am.

AM_CPPFLAGS = -I$(top_srcdir) -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 $(ENGINE_CFLAGS)
# Contraction into fused multiply-adds would let the compiler change quantized codes.
AM_CFLAGS = -std=c11 -O2 -ftree-vectorize -pthread -ffp-contract=off \
	-Wall -Wextra -Wshadow -Wformat=2 -Wvla -Wstrict-prototypes -Wmissing-prototypes $(WERROR)
AM_LDFLAGS = -pthread
ARFLAGS = cr

bin_PROGRAMS =
check_PROGRAMS =
check_LIBRARIES =
noinst_LIBRARIES = libquench.a
libquench_a_SOURCES = engine/quench.h
libquench_a_LIBADD =
libfuzz_a_SOURCES =
EXTRA_DIST = LICENSE
CLEANFILES =
BUILT_SOURCES =
BUNDLED_FILES =

LDADD = libquench.a $(ENGINE_LIBS) -lm

include engine/base/build.am
include kernels/build.am
include engine/hub/build.am
include engine/model/build.am
include engine/text/build.am
include engine/collect/build.am
include engine/worker/build.am
include engine/forward/build.am
include engine/quant/build.am
include engine/formats/build.am
include engine/formats/gguf/build.am
include engine/formats/imatrix/build.am
include engine/recipe/build.am
include engine/audit/build.am
include engine/team/build.am
include engine/pipeline/build.am
include engine/convert/build.am
include engine/eval/build.am
include engine/probe/build.am
include engine/plan/build.am
include engine/store/build.am
include engine/run/build.am
include engine/publish/build.am
include ui/build.am
include src/build.am
include share/build.am
include tests/fuzz/build.am
include tests/build.am
