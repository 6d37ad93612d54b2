AC_PREREQ([2.69])
AC_INIT([quench], [0.1.0])
AC_CONFIG_SRCDIR([engine/quench.h])
AC_CONFIG_AUX_DIR([.build-aux])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

# No -O here: it would override the levels that Makefile.am gives the engine and the kernels.
: "${CFLAGS=-g1}"
AC_PROG_CC
# Only the tests of the CUDA backend are C++.
: "${CXXFLAGS=-g1}"
AC_PROG_CXX
AM_PROG_AR
AC_PROG_RANLIB
AC_CANONICAL_HOST
PKG_PROG_PKG_CONFIG

PKG_CHECK_MODULES([ENGINE],
    [openblas lapacke sqlite3 jansson yaml-0.1 libpcre2-8 libutf8proc libcurl libxxhash libmd
     snappy libzstd zlib libbrotlidec])
AC_CHECK_LIB([csv], [csv_parse], [ENGINE_LIBS="$ENGINE_LIBS -lcsv"], [AC_MSG_ERROR([libcsv is needed])])
PKG_CHECK_MODULES([CURSES], [ncursesw])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [], [AC_MSG_WARN([the unit tests need cmocka])])

AM_CONDITIONAL([X86_64], [test "$host_cpu" = x86_64])

m4_include([kernels/cuda/cuda.m4])

m4_include([engine/team/mpi.m4])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [AC_SUBST([WERROR], [-Werror])])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
