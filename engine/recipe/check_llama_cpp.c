/* Where llama.cpp and its fork ik_llama.cpp differ. What neither can run, the format refuses. */
#include "engine/formats/gguf/families.h"
#include "engine/formats/gguf/ik_types.h"
#include "engine/recipe/checks.h"

void llama_cpp_check_model(struct serving *serving)
{
    const struct scheme *scheme = qconfig_ik_scheme(serving->qconfig);
    if (scheme)
        serving_object(serving, LOAD_STOPS, 0,
                       "llama.cpp cannot load %s, a type of ik_llama.cpp's own: choose another",
                       scheme->name);
}

void ik_check_model(struct serving *serving)
{
    const struct qconfig *qconfig = serving->qconfig;
    const struct gguf_family *family = gguf_family_of(qconfig->model);
    if (family && !ik_has_architecture(family->architecture))
        serving_object(serving, LOAD_STOPS, 0,
                       "ik_llama.cpp lacks the %s architecture: use llama.cpp and its types",
                       family->architecture);
    for (int i = 0; i < qconfig->scheme_count; i++)
        if (!ik_has_scheme(&qconfig->schemes[i]))
            serving_object(
                serving, LOAD_STOPS, i,
                "ik_llama.cpp cannot load %s, a type that only llama.cpp has: choose another",
                qconfig->schemes[i].name);
    if (qconfig_ik_scheme(qconfig))
        notes_add(&serving->remarks, qconfig->serves_ik ? QUENCH_NOTE : QUENCH_WARNING,
                  "mainline llama.cpp cannot load this file, since only ik_llama.cpp has %s",
                  qconfig_ik_scheme(qconfig)->name);
}
