#include "engine/text/chat/formats.h"

#include <stddef.h>
#include <strings.h>

#include "engine/base/numbers.h"
#include "engine/model/family.h"
#include "engine/model/model.h"
#include "engine/text/chat/tool_formats.h"

#define EACH(turn) "{% for m in messages %}" turn "{% endfor %}"
#define BY_ROLE(system, user, assistant)                                                           \
    EACH("{% if m.role == 'system' %}" system "{% elif m.role == 'assistant' %}" assistant         \
         "{% else %}" user "{% endif %}")
/* For formats in which the system prompt is part of the first user turn. */
#define NO_SYSTEM "{{ raise_exception('no system role') }}"

static const struct format {
    const char *name;
    const char *template;
} formats[] = {
    {CHAT_FORMAT_AUTO, NULL},
    {CHAT_FORMAT_TEMPLATE, NULL},
    {"chatml", EACH("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n")},
    {"llama-2", BY_ROLE("<s>[INST] {{ '<<SYS>>\n' + m.content + '\n<</SYS>>\n\n' }}",
                        "{{ '<s>[INST] ' if loop.first or loop.previtem.role != 'system' }}"
                        "{{ m.content | trim }} [/INST]",
                        " {{ m.content | trim }} </s>")},
    {"llama-3",
     "<|begin_of_text|>" EACH(
         "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>")},
    {"mistral",
     "<s>" BY_ROLE(NO_SYSTEM, "[INST] {{ m.content }}[/INST]", " {{ m.content | trim }}</s>")},
    {"glm", "[gMASK]<sop>" EACH("<|{{ m.role }}|>\n{{ m.content }}")},
    {"gemma",
     "<bos>" BY_ROLE(NO_SYSTEM, "<start_of_turn>user\n{{ m.content | trim }}<end_of_turn>\n",
                     "<start_of_turn>model\n{{ m.content | trim }}<end_of_turn>\n")},
    {"phi-3", EACH("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n") "<|endoftext|>"},
    {"deepseek",
     "<｜begin▁of▁sentence｜>" BY_ROLE("{{ m.content }}", "<｜User｜>{{ m.content }}",
                                       "<｜Assistant｜>{{ m.content }}<｜end▁of▁sentence｜>")},
    {"deepseek-v3.2", DEEPSEEK_V32_TEMPLATE},
    {"deepseek-v4", DEEPSEEK_V4_TEMPLATE},
    {"deepseek-v4.1", DEEPSEEK_V41_TEMPLATE},
    {"kimi-k3", KIMI_K3_TEMPLATE},
    {"granite",
     EACH("<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n")},
    {"plain", "{{ bos_token }}{{ messages | map(attribute='content') | join('\n\n') }}"},
};

const char *chat_format_name_at(int index)
{
    return index < COUNT_OF(formats) ? formats[index].name : NULL;
}

const char *chat_format_template(const char *name)
{
    for (int i = 0; i < COUNT_OF(formats); i++)
        if (strcasecmp(formats[i].name, name) == 0)
            return formats[i].template;
    return NULL;
}

const char *chat_format_of_family(const struct quench_model *model)
{
    return model->decoder ? model->decoder->family->chat_format : NULL;
}

bool chat_format_is_own(const char *name)
{
    return !name || strcasecmp(name, CHAT_FORMAT_AUTO) == 0 ||
           strcasecmp(name, CHAT_FORMAT_TEMPLATE) == 0;
}
