/*
 * Templates for the models whose publishers write chats out in Python. The markers, tags and
 * headings are DeepSeek's and Moonshot's. Their instructions about tools are not here.
 *
 * GGUF files carry these, so they keep to the Jinja that llama.cpp runs. It picks its parser of
 * answers by words in the source: "dsml_token", the name of the block of calls, and Kimi's markers.
 */
#ifndef QUENCH_TEXT_CHAT_TOOL_FORMATS_H
#define QUENCH_TEXT_CHAT_TOOL_FORMATS_H

/* clang-format off */

/* Defines `thinks`, and words(turn). */
#define PREAMBLE \
    "{% set asked = enable_thinking if enable_thinking is defined else true %}" \
    "{% set thinks = thinking if thinking is defined else asked %}" \
    "{% macro words(m) %}{% if m.content is string %}{{ m.content }}{% elif m.content %}" \
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endmacro %}"
#define EACH_CALL(call) "{% for call in m.tool_calls %}" call "{% endfor %}"
/* They may come as text. */
#define EACH_ARGUMENT(argument) \
    "{% set given = call.function.arguments %}" \
    "{% set given = (given | from_json) if given is string and given else (given or {}) %}" \
    "{% for key, value in given.items() %}" argument "{% endfor %}"
#define VALUE "{{ value if value is string else (value | tojson) }}"
#define REASONING "{{ m.reasoning_content or '' }}"

/* ---- DeepSeek ---- */

/* Reasoning is kept behind `ns.last`, the last turn that asks. */
#define DEEPSEEK_START(asks) \
    PREAMBLE "{% set dsml_token = '｜DSML｜' %}{% set ns = namespace(last=-1) %}" \
             "{% for m in messages %}{% if " asks " %}{% set ns.last = loop.index0 %}{% endif %}" \
             "{% endfor %}{% set prompted = messages and messages[0].role == 'system' %}" \
             "<｜begin▁of▁sentence｜>"
#define DEEPSEEK_SYSTEM(before, after) \
    "{% if prompted %}{{ words(messages[0]) }}{% endif %}" \
    "{% if tools %}{{ '\\n\\n## Tools\\n" before "\\n' }}" \
    "{% for tool in tools %}{{ tool.function | tojson }}{{ '\\n' }}{% endfor %}" after "{% endif %}"
#define DEEPSEEK_ANSWER(keeps, calls, space) \
    "{% if thinks and (" keeps ") %}<think>" REASONING "{% endif %}</think>{{ words(m) }}" \
    "{% if m.tool_calls %}{{ '\\n\\n<｜DSML｜" calls ">\\n' }}" \
    EACH_CALL("<｜DSML｜" space "invoke name=\"{{ call.function.name }}\">\n" \
              EACH_ARGUMENT("{{ '' if loop.first else '\\n' }}<｜DSML｜" space "parameter " \
                            "name=\"{{ key }}\" " \
                            "string=\"{{ 'true' if value is string else 'false' }}\">" \
                            VALUE "</｜DSML｜" space "parameter>") \
              "{{ '\\n' }}</｜DSML｜" space "invoke>\n") \
    "</｜DSML｜" calls ">{% endif %}<｜end▁of▁sentence｜>"
#define AFTER(roles) "(loop.index0 and messages[loop.index0 - 1].role in [" roles "])"

#define V32_OPENING(after_tool) "{{ '\\n\\n' if " after_tool " else '<｜Assistant｜>' }}"
/* Without thinking DeepSeek opens an answer with </think> alone, but llama.cpp needs both tags. */
#define DEEPSEEK_V32_TEMPLATE \
    DEEPSEEK_START("m.role == 'user'") DEEPSEEK_SYSTEM("<functions>", "</functions>\n") \
    "{% for m in messages %}{% if m.role == 'assistant' %}" V32_OPENING(AFTER("'tool'")) \
    DEEPSEEK_ANSWER("loop.index0 > ns.last", "function_calls", "") \
    "{% elif m.role == 'tool' %}{{ '' if " AFTER("'tool'") " else '\\n\\n<function_results>' }}" \
    "\n<result>{{ words(m) }}</result>" \
    "{% if loop.last or messages[loop.index].role != 'tool' %}" \
    "{{ '\\n' }}</function_results>{% endif %}" \
    "{% elif m.role == 'user' %}<｜User｜>{{ words(m) }}" \
    "{% elif not loop.first %}{{ words(m) }}{% endif %}{% endfor %}" \
    "{% if add_generation_prompt %}" V32_OPENING("messages and messages[-1].role == 'tool'") \
    "{{ '<think>' if thinks else '<think></think>' }}{% endif %}"

/* Tools' results are parts of a user's turn. */
#define V4_TURNS(system, calls, space) \
    DEEPSEEK_SYSTEM("\\n### Available Tool Schemas\\n", "") \
    "{% for m in messages %}{% if m.role == 'assistant' %}<｜Assistant｜>" \
    DEEPSEEK_ANSWER("tools or loop.index0 > ns.last", calls, space) \
    "{% elif m.role != 'system' %}{{ '\\n\\n' if " AFTER("'user', 'tool'") " else '<｜User｜>' }}" \
    "{% if m.role == 'tool' %}<tool_result>{{ words(m) }}</tool_result>" \
    "{% else %}{{ words(m) }}{% endif %}" \
    "{% elif not loop.first %}" system "{{ words(m) }}{% endif %}{% endfor %}" \
    "{% if add_generation_prompt %}<｜Assistant｜>" \
    "{{ '<think>' if thinks else '</think>' }}{% endif %}"

#define DEEPSEEK_V4_TEMPLATE \
    DEEPSEEK_START("m.role in ['user', 'tool']") V4_TURNS("", "tool_calls", "")

#define DEEPSEEK_V41_TEMPLATE \
    DEEPSEEK_START("m.role == 'user' or (m.role == 'system' and not loop.first)") \
    "{% if thinks or prompted or tools %}<｜System｜>{% endif %}{% if thinks %}" \
    "{% set effort = reasoning_effort or 'high' %}Reasoning Effort: " \
    "{{ effort if effort is number else {'low': 50, 'max': 100}.get(effort, 75) }} " \
    "(range 1-100, the higher the value, the more thorough the reasoning)\n\n{% endif %}" \
    V4_TURNS("<｜System｜>", " calls", " ")

/* ---- Kimi K3 ---- */

#define ELEMENT(tag, attributes, body) \
    "<|open|>" tag attributes "<|sep|>" body "<|close|>" tag "<|sep|>"
#define MESSAGE(attributes, body) ELEMENT("message", attributes, body) "<|end_of_msg|>"
#define ATTRIBUTE(name, text) \
    " " name "=\"{{ (" text ") | string | replace('&', '&amp;') | replace('\"', '&quot;') }}\""
#define ROLE ATTRIBUTE("role", "m.role") "{% if m.name %}" ATTRIBUTE("name", "m.name") "{% endif %}"
#define KIMI_TYPE \
    "'string' if value is string else 'boolean' if value is boolean else 'null' if value is none " \
    "else 'number' if value is number else 'object' if value is mapping else 'array'"
#define KIMI_CALL \
    ELEMENT("call", ATTRIBUTE("tool", "call.function.name") ATTRIBUTE("index", "loop.index"), \
            EACH_ARGUMENT(ELEMENT("argument", \
                                  ATTRIBUTE("key", "key") ATTRIBUTE("type", KIMI_TYPE), VALUE)))
#define KIMI_ANSWER \
    "{% if thinks %}" ELEMENT("think", "", REASONING) "{% endif %}" \
    ELEMENT("response", "", "{{ words(m) }}") \
    "{% if m.tool_calls %}" ELEMENT("tools", "", EACH_CALL(KIMI_CALL)) "{% endif %}"
/* A result is that of the call with its id, or else of the call in its place. */
#define KIMI_RESULT \
    "{% set ns.name = ns.calls[ns.done].function.name if ns.done < ns.calls | length " \
    "else m.name %}" \
    "{% for call in ns.calls %}{% if call.id and call.id == m.tool_call_id %}" \
    "{% set ns.name = call.function.name %}{% endif %}{% endfor %}{% set ns.done = ns.done + 1 %}" \
    MESSAGE(" role=\"tool\"" ATTRIBUTE("tool", "ns.name") ATTRIBUTE("index", "ns.done"), \
            "{{ words(m) }}")

#define KIMI_K3_TEMPLATE \
    PREAMBLE "{% set ns = namespace(calls=[], done=0, name='') %}{% if tools %}" \
    MESSAGE(" role=\"system\" type=\"tool-declare\"", \
            "# Tools\n\n```json\n{{ tools | tojson(separators=(',', ':')) }}\n```") \
    "{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}" \
    "{% set ns.calls = m.tool_calls or [] %}{% set ns.done = 0 %}" MESSAGE(ROLE, KIMI_ANSWER) \
    "{% elif m.role == 'tool' %}" KIMI_RESULT \
    "{% else %}" MESSAGE(ROLE, "{{ words(m) }}") "{% endif %}{% endfor %}" \
    "{% if add_generation_prompt %}<|open|>message role=\"assistant\"<|sep|>" \
    "<|open|>{{ 'think' if thinks else 'response' }}<|sep|>{% endif %}"

/* clang-format on */

#endif
