# Read after a build folder's Makefile: make -f Makefile -f .../fuzz.mk fuzz/fuzzer
# Only the code that reads input is instrumented. The rest comes from the ordinary libraries.

FUZZ_CC = clang
FUZZ_PARSERS = engine/base/% engine/hub/% engine/model/% engine/text/% engine/formats/% \
	engine/recipe/% engine/audit/%
FUZZ_SOURCES = $(filter %.c,$(filter $(FUZZ_PARSERS),$(libquench_a_SOURCES)) $(libfuzz_a_SOURCES)) \
	src/tensor_types.c
FUZZ_OBJECTS = $(FUZZ_SOURCES:%.c=fuzz/%.o)
FUZZ_CHECKS = -fsanitize=address,undefined -fno-sanitize-recover=all
# Tracing comparisons would let addresses steer the fuzzer, and a seed would not repeat a run.
FUZZ_CFLAGS = -std=c11 -O0 -gline-tables-only $(FUZZ_CHECKS) \
	-fsanitize-coverage=inline-8bit-counters,pc-table

fuzz/%.o: $(top_srcdir)/%.c
	@mkdir -p $(@D)
	$(FUZZ_CC) $(DEFS) $(AM_CPPFLAGS) $(FUZZ_CFLAGS) -MMD -MP -c -o $@ $<

fuzz/fuzzer: $(FUZZ_OBJECTS) libcli.a libui.a libquench.a
	$(FUZZ_CC) -fsanitize=fuzzer $(FUZZ_CHECKS) -rdynamic -o $@ $(FUZZ_OBJECTS) $(PROGRAM_LDADD)

-include $(FUZZ_OBJECTS:.o=.d)
