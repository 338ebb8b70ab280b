"""Small templates with the limitations that real ones have, so that their tests always run."""

from functools import cache

from tests.text.families import _GEMMA_VALUE, EVERY, Family, family

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_LAST_USER = (
    "{% set last = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
)


def _drops_old_reasoning(keep):
    """Needs a user's message, refuses a late system message, and writes empty reasoning in the current turn."""
    return (
        _LAST_USER + "{{ raise_exception('no user') if last.user < 0 }}" + _TOOLS + "{% for m in messages %}"
        "{{ raise_exception('too late') if m.role == 'system' and not loop.first }}<|turn|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and (loop.index0 > last.user or " + keep + ") %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content | trim }}" + _CALLS + "</s>"
        "{% endfor %}<|turn|>assistant\n<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}"
    )


QUIRKS = {
    "no-switch": _drops_old_reasoning("false"),
    "preserve-thinking": _drops_old_reasoning("preserve_thinking"),
    "clear-thinking": _drops_old_reasoning("clear_thinking is false"),
    # It writes one call, takes either text or reasoning beside it, and drops both once a final answer follows.
    # Its notation for schemas has no unions, references, constraints or nested descriptions.
    "channels": (
        "{% macro w(s) %}{% if s.type == 'string' and s.enum %}{{ s.enum | join('|') }}{% elif s.properties %}("
        "{% for k, v in s.properties.items() %}{{ k }}: {{ w(v) }}, {% endfor %}){% else %}{{ s.type or 'any' }}"
        "{% endif %}{% endmacro %}{% for t in tools or [] %}"
        "// {{ t.function.description + '' }}\n{{ t.function.name }}("
        "{% for k, v in (t.function.parameters.properties or {}).items() %}// {{ v.description }}\n{{ k }}: {{ w(v) }}"
        "{{ ' = ' + v.default if v.default is defined }},{% endfor %})\n{% endfor %}"
        "{% for m in messages %}{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
        "{% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if (m.content or m.thinking) and not answered | list %}<|start|>assistant<|channel|>analysis<|message|>"
        "{{ m.content or m.thinking }}<|end|>{% endif %}{% set f = m.tool_calls[0].function %}<|start|>assistant"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not m.name }}"
        "<|start|>{{ m.name }}<|message|>{{ m.content | tojson }}<|end|>"
        "{% elif m.role == 'user' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}<|start|>assistant"
    ),
    # It writes results inside the assistant's turn and before its text, and skips arguments named like keywords.
    "one-turn": (
        _GEMMA_VALUE + _LAST_USER + "{% macro p(s) %}{% for k, v in (s.properties or {}) | dictsort "
        "if k not in ('type', 'description') %}{{ k }}:({{ v.description }},{{ v.type | upper }}"
        "{{ ',nullable' if v.nullable }}{{ p(v) }}){% endfor %}{% endmacro %}{% for t in tools or [] %}"
        "{{ t.function.name }}:{{ t.function.description }}{{ p(t.function.parameters or {}) }}{% endfor %}"
        "{% for m in messages %}{% if m.role != 'tool' %}"
        "{% if m.role != 'assistant' or loop.first or loop.previtem.role != 'tool' %}<|turn|>{{ m.role }}\n{% endif %}"
        "{% if m.tool_calls and m.reasoning_content and loop.index0 > last.user %}"
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}{% set later = messages[loop.index:] %}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ w(c.function.arguments) }}<tool_call|>"
        "{% endfor %}{% for r in later if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}"
        "<|tool_response>{{ r.name }}:{{ r.content }}<tool_response|>{% endfor %}{{ m.content }}"
        "{{ '</s>' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
        "{{ '<|turn|>assistant\n' if messages[-1].role != 'tool' }}"
    ),
    # Roles must alternate, the system message shows only in a final user's message, and text beside calls is dropped.
    "alternating": (
        "{% set n = namespace(turns=0) %}{% for m in messages if m.role != 'system' %}{% if m.tool_calls %}"
        '[TOOL_CALLS][{% for c in m.tool_calls %}{{ c.function | tojson }}{{ ", " if not loop.last }}{% endfor %}]</s>'
        "{% elif m.role == 'tool' %}{{ raise_exception('id') if m.tool_call_id | length != 9 }}[RESULT]{{ m.content }}"
        "{% else %}{{ raise_exception('alternate') if (m.role == 'user') != (n.turns % 2 == 0) }}"
        "{{ raise_exception('empty') if m.role == 'assistant' and not m.content }}"
        "{{ tools | tojson if tools and not n.turns }}{% set n.turns = n.turns + 1 %}"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}{% endif %}{% endfor %}"
    ),
    # No marker begins a call, text beside one is dropped, and the first message is taken for the user's.
    "bare-calls": (
        "{% set start = 1 if messages[0].role == 'system' else 0 %}{{ messages[0].content if start }}"
        + _TOOLS
        + "{% for m in messages[start:] %}<|turn|>{{ 'user' if loop.first else m.role }}\n"
        "{% if m.tool_calls and not loop.first %}{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}</s>'
        "{% endfor %}<|turn|>assistant\n"
    ),
    # It asks for calls in a format, but renders only each message's content.
    "content-only": (
        "{% set off = enable_thinking is false or '/no_think' in messages[0].content %}"
        "{% set empty = '<think>\n\n</think>\n' if off else '' %}"
        "{% if xml_tools %}Own tools: {{ xml_tools }}\n<tool_call>\n{...}\n</tool_call></s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ 'user' if m.role == 'tool' else m.role }}\n"
        "{{ empty if m.role == 'assistant' }}{{ m.content.replace('/no_think', '') }}</s>{% endfor %}"
        "<|turn|>assistant\n{{ empty }}"
    ),
}
ALL = [*QUIRKS, *EVERY]


@cache
def model_of(name, controls=True):
    """The source's newlines become expressions, since Jinja drops one that follows a block."""
    if name not in QUIRKS:
        return family(name, controls)
    return Family(QUIRKS[name].replace("%}\n", "%}{{ '\\n' }}") + "{# end #}", controls)
