# The CUDA backend needs nvcc and the toolkit's headers. It links none of NVIDIA's libraries.
AC_ARG_WITH([cuda],
    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
        [build for CUDA cards, with the toolkit in DIR (default: if one is found)])],
    [], [with_cuda=check])
AC_ARG_VAR([NVCC], [the CUDA compiler, version 12 or later])
AC_ARG_VAR([NVCCFLAGS], [its flags, such as -ccbin or further -gencode targets])

have_cuda=no
AS_IF([test "$with_cuda" != no], [
    AS_CASE([$with_cuda],
        [yes | check], [cuda_path=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:/usr/local/cuda/bin],
        [cuda_path=$with_cuda/bin])
    AC_PATH_PROG([NVCC], [nvcc], [], [$cuda_path])
    AC_MSG_CHECKING([for a CUDA toolkit with cuBLAS and cuSOLVER])
    AS_IF([test -n "$NVCC"], [
        # Debian's toolkit has its headers in /usr/include, which needs no flag.
        cuda_root=$(dirname "$(dirname "$(readlink -f "$(command -v "$NVCC")")")")
        cuda_include=$cuda_root/include
        AS_IF([test -f "$cuda_include/cuda.h" && test ! "$cuda_include" -ef /usr/include],
            [CUDA_CPPFLAGS="-isystem $cuda_include"])
        saved_CPPFLAGS=$CPPFLAGS
        CPPFLAGS="$CPPFLAGS $CUDA_CPPFLAGS"
        echo '__global__ void probe() {}' >conftest.cu
        AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#include <cublas_v2.h>
#include <cuda.h>
#include <cusolverDn.h>
_Static_assert(CUDA_VERSION >= 12000, "the toolkit is too old");]])],
            [AS_IF([$NVCC $NVCCFLAGS -arch=sm_80 -ptx -o conftest.ptx conftest.cu \
                        >&AS_MESSAGE_LOG_FD 2>&1], [have_cuda=yes])])
        rm -f conftest.cu conftest.ptx
        CPPFLAGS=$saved_CPPFLAGS])
    AC_MSG_RESULT([$have_cuda])
    AS_IF([test "$have_cuda" = no && test -n "$NVCC" && test "$with_cuda" = check],
        [AC_MSG_WARN([$NVCC is not of a working CUDA toolkit of version 12 or later, so this build cannot use cards: see config.log])])
    AS_IF([test "$have_cuda" = no && test "$with_cuda" != check],
        [AC_MSG_ERROR([no working CUDA toolkit of version 12 or later: see config.log, and name its folder with --with-cuda=DIR or build --without-cuda])])])

AS_IF([test "$have_cuda" = yes],
    [AC_DEFINE([HAVE_CUDA], [1], [Whether the CUDA backend can open a card.])
     # The toolkit from NVIDIA's Python packages has only lib.
     AS_IF([test -d "$cuda_root/lib64"], [cuda_lib=lib64], [cuda_lib=lib])
     AC_DEFINE_UNQUOTED([CUDA_LIBRARY_FOLDER], ["$cuda_root/$cuda_lib"],
        [Where to look for cuBLAS and cuSOLVER if the loader does not find them.])
     # Blackwell's, from CUDA 12.8 on. Without them the driver must compile the PTX.
     for code in sm_100 sm_120; do
         AS_IF([$NVCC --list-gpu-code 2>/dev/null | grep -qx $code],
             [CUDA_NEWER_CODES="$CUDA_NEWER_CODES$code,"])
     done],
    [CUDA_CPPFLAGS=])
# Even a build without CUDA looks for the driver, to say that it cannot use it.
AC_SEARCH_LIBS([dlopen], [dl])
AC_SUBST([CUDA_NEWER_CODES])
AC_SUBST([CUDA_CPPFLAGS])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
