"""Chat templates that exercise the template language."""

# Between them, all of the language that quench runs.
LANGUAGE = {
    "white space": (
        "a \n  {% if true %}  \nb\n {# note #}\n\t{%- endif -%}\n c {{- 1 }} {{ 2 -}}\r\n d\n  "
        "{%+ if 1 +%}\n e {% endif %}\n{{ 3 }} {% if 1 %} f{% endif %} {#- x -#} g\n\n"
    ),
    "operators": (
        "{{ 1 + 2 * 3 - -1 }} {{ 7 // 2 }} {{ -7 % 3 }} {{ 1 / 4 }} {{ 'a' ~ 1 ~ none }} "
        "{{ 'ab' * 2 }} {{ [1] + [2.5, 'it\\'s'] }} {{ not 1 == 2 }} {{ 'a' not in 'bc' }} "
        "{{ 0 or 'x' }} {{ '' and 1 }} {{ (1 < 2) != (2 <= 1) }} {{ 'y' if nothing }}"
        "{{ 1 if 0 else 2 if 1 else 3 }} {{ 'a' in nothing }} {{ 'role' in messages[0] }} "
        "{{ 'a' 'b' + '\\u00e9\\n\\d' }} {{ 2 in (1, 2) }}"
    ),
    "loops": (
        "{% for m in messages if m.role != 'system' %}{{ loop.index }}{{ loop.index0 }}"
        "{{ loop.revindex }}{{ loop.first }}{{ loop.last }}{{ loop.length }}"
        "{{ loop.previtem is defined }}{{ loop.nextitem.role if not loop.last }}"
        "{% for k, v in m.items() %}{% if k == 'role' %}{% continue %}{% endif %}{{ v }}"
        "{% break %}{% endfor %}{% endfor %}{% for i in range(5, 0, -2) %}{{ i }}{% endfor %}"
        "{% for x in nothing %}{% else %}none{% endfor %}"
    ),
    "scopes": (
        "{% set n = 0 %}{% set ns = namespace(n=0, seen=[]) %}{% for m in messages %}"
        "{% set n = n + 1 %}{{ n }}{% set ns.n = ns.n + 1 %}{% set ns.seen = ns.seen + [m.role] %}"
        "{% endfor %}{{ n }}{{ ns.n }}{{ ns.seen }}{% set a, b = [1, 2] %}{{ b }}{% set block %} "
        "{{ bos_token }} {% endset %}[{{ block }}]{{ eos_token }}"
    ),
    "macros": (
        "{% macro down(n, mark='.') %}{{ n }}{{ mark }}{% if n %}{{ down(n - 1, mark=mark) }}"
        "{% endif %}{% endmacro %}{{ down(2) }}{{ down(1, '!') | length }}{% generation %}"
        "{{ messages[-1].content }}{% endgeneration %}"
    ),
    "slices": (
        "{% set c = messages[-1]['content'] %}{{ c[1:4] }}{{ c[-2:] }}{{ c[0] }}{{ c | length }}"
        "{{ messages[::-1] | map(attribute='role') | join(',') }}{{ messages[1:] | length }}"
        "{{ messages[9] is defined }}{{ messages.0.role }}{{ (messages | last).role }}"
    ),
    "strings": (
        "{% for m in messages %}{% set c = m.content %}[{{ c | trim }}|{{ c.lstrip('\\n') }}|"
        "{{ c.rstrip() }}|{{ c.split('</think>')[-1].strip() }}|{{ c.split() | join('+') }}|"
        "{{ c.split(' ', 1) | length }}|{{ c.startswith(('H', 'O')) }}{{ c.endswith('?') }}|"
        "{{ c.replace('e', '33') }}|{{ m.role | capitalize }}{{ m.role.upper() }}"
        "{{ m.role.title() }}]{% endfor %}"
        "{{ strftime_now('%d %b %Y') if strftime_now is defined }}"
    ),
    "numbers": (
        "{% for limit, word in {512: 'long', 8: 'short'} | dictsort %}{{ word if 100 <= limit }}"
        "{% endfor %}{{ {1: 'a'}[1] }}{{ {1: 'a'} }}{{ {1: 'a'} | tojson }}{{ '1' in {1: 2} }}"
        "{{ '0.5' | float }}{{ '12x' | int }}{{ 'x' | int(3) }}{{ -2 | abs }}{{ 2 ** 3 }}{{ 1e3 }}"
        "{{ 2.567 | round(2) }}{{ 1 < 2 < 2 }}{{ 3 > 2 >= 2 }}{{ 9 is divisibleby 3 }}"
        "{{ [0] * 2 }}{{ 2 * 'a' }}{% set a, b = 1, 2 %}{{ a + b }}"
    ),
    "orders": (
        "{% set l = ['b', 'A', 'a', 'C'] %}{{ l | sort }}{{ l | sort(true, true) }}{{ l | max }}"
        "{{ l | min }}{{ l | unique | list }}{{ [1, 2] | sum }}{{ {'a': 2, 'b': 1} | dictsort(by="
        "'value') | map('first') | join }}"
        "{{ messages | sort(attribute='role') | join(' ', 'role') }}"
        "{{ [{'a': {'b': 1}}, {'a': {}}] | map(attribute='a.b', default=0) | list }}"
        "{{ dict({'a': 1, 'b': 2} | items | rejectattr('0', 'eq', 'a') | list, c=3) }}"
        "{{ {'b': 1, 'a': [1, 2]} | tojson(sort_keys=true, separators=(',', ':')) }}"
    ),
    "formats": (
        "{{ '<{}|{x}{{}}>'.format(1, x='é') }}{{ '{1}{0}'.format('a', 'b') }}{{ '%s%%' % 5 }}"
        "{{ '%s %d' | format('a', 2) }}{{ 'a\\n\\nb\\n' | indent(2) }}"
        "{{ 'a\\nb' | indent(first=true) }}"
        "{{ '-'.join(['a', 'b']) }}{{ 'éab'[::-1] }}{{ 'éaba'.find('a') }}{{ 'éaba'.rfind('a') }}"
        "{{ 'aba'.count('a') }}{{ 'aba'.removeprefix('a').removesuffix('x') }}{{ ['\\u00a0é'] }}"
        "{{ 'a\\r\\nb'.splitlines() }}{{ 'it\\'s a-b' | title }}{{ '<' + '>' | safe }}"
        "{{ '<&' | e }}"
    ),
    "blocks": (
        "{% filter trim | upper %} a {% endfilter %}{% set x | trim %} b {% endset %}{{ x }}"
        "{% raw %}\n{{ c }} {% if %} {%- endraw %}\n{% for m in messages %}{% macro f() %}"
        "{{ m.role }}{% endmacro %}{{ f() }}{% endfor %}{% if true %}{% macro g() %}1{% endmacro %}"
        "{% else %}{% macro g() %}2{% endmacro %}{% endif %}{{ g() }}{{ g is defined }}"
        "{{ {'items': {}}.items is mapping }}{{ {}['keys'] is defined }}"
        "{{ namespace(items=1).items }}"
    ),
    "data": (
        "{% set d = {'b': [1, {'c': none}], 'A': true, 'é': 0.1, 'e': {}} %}{{ d | tojson }}"
        "{{ d | tojson(indent=2) }}{{ messages | tojson(ensure_ascii=true) }}{{ d }}"
        "{{ d | dictsort | first | first }}{{ d.get('x', 5) }}{{ d.get('x') }}"
        "{{ d.keys() | list }}{{ x | default('y') }}"
        "{{ messages | selectattr('role', 'equalto', 'user') | list | length }}"
        "{{ ['a', 'b'] | reject('equalto', 'a') | join }}{{ '12' | int + 1 }}{{ tools is none }}"
        "{% for v in [1, 'a', none, d, [], false, nothing] %}{{ v is string }}{{ v is mapping }}"
        "{{ v is iterable }}{{ v is not defined }}{{ v is false }}{{ v is number }}{% endfor %}"
    ),
}
