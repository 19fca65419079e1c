"""Small chat templates that write calls as each family's does, and share its quirks."""

FRAME = """
{%- macro fail(why) %}{{ raise_exception(why) }}{% endmacro %}
MACROS
{%- if tools %}LISTING{% endif %}
{%- for message in messages %}CHECK
{{- '<|im_start|>' + message.role + '\\n' }}BODY{{ '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
CONTENT = "{{ message.content }}"
NINE = "{{ fail('an id has nine characters') if ID | length != 9 }}"


def template(body=CONTENT, listing="{{ tools | tojson }}", check="", macros=""):
    parts = {"BODY": body, "LISTING": listing, "CHECK": check, "MACROS": macros}
    source = FRAME
    for name, part in parts.items():
        source = source.replace(name, part)
    return source


def each_call(text, between=""):
    start = "{% for it in message.tool_calls %}{% set call = it.function %}"
    return f"{start}{text}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


def each_argument(text, between=""):
    start = "{% for key, value in call.arguments.items() %}"
    return f"{start}{text}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


def in_list(opening, text, closing=""):
    calls = each_call(text, ", ")
    return f"{CONTENT}{{% if message.tool_calls %}}{opening}[{calls}]{closing}{{% endif %}}"


def pythonic(string):
    value = (
        f"{{{{ {string} if value is string else value | tojson if value is mapping else value }}}}"
    )
    call = "{{ call.name }}(" + each_argument("{{ key }}=" + value, ", ") + ")"
    return template(in_list("<|tool_call_start|>", call, "<|tool_call_end|>"))


def gemma(opening, closing, quote):
    macros = """
    {%- macro show(value) %}
      {%- if value is string %}QUOTE{{ value }}QUOTE
      {%- elif value is mapping %}{{ '{' }}
        {%- for key, item in value | dictsort %}{{ key }}:{{ show(item) }}{{ ',' if not loop.last }}
        {%- endfor %}{{ '}' }}
      {%- elif value is sequence %}[
        {%- for item in value %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]
      {%- else %}{{ value | tojson if value is boolean else value }}{% endif %}
    {%- endmacro %}""".replace("QUOTE", quote)
    call = opening + "call:{{ call.name }}{{ show(call.arguments) }}" + closing
    return template(CONTENT + each_call(call), macros=macros)


XML_ARGUMENT = """<parameter={{ key }}>
{{ value | tojson if value is sequence and value is not string else value }}
</parameter>
"""
RESULT_ID = "{% if message.role == 'tool' %}" + NINE.replace("ID", "message.tool_call_id")
RESULT_ID += "{{ message.tool_call_id }} {% endif %}"
CALL_ID = NINE.replace("ID", "it.id")
ALTERNATING = "{{ fail('alternate') if message.role != ['user', 'assistant'][loop.index0 % 2] }}"

WRITING_CALLS = {
    "hermes": template(CONTENT + each_call("<tool_call>\n{{ call | tojson }}\n</tool_call>", "\n")),
    "xml": template(
        CONTENT
        + each_call(
            "<tool_call>\n<function={{ call.name }}>\n"
            + each_argument(XML_ARGUMENT)
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "llama": template(
        CONTENT + each_call("{{ {'name': call.name, 'parameters': call.arguments} | tojson }}"),
        check="{{ fail('one call') if 'tool_calls' in message and "
        "message.tool_calls | length != 1 }}",
    ),
    "mistral list": template(
        RESULT_ID + in_list("[TOOL_CALLS] ", CALL_ID + "{{ dict(call, id=it.id) | tojson }}"),
        check="{% if message.role == 'system' and messages[-1].role != 'user' %}{% continue %}"
        "{% endif %}",
    ),
    "mistral named": template(
        RESULT_ID
        + CONTENT
        + each_call(
            CALL_ID + "[TOOL_CALLS]{{ call.name }}[CALL_ID]{{ it.id }}[ARGS]"
            "{{ call.arguments | tojson }}"
        )
    ),
    "python": pythonic("value | tojson"),
    "python in bare single quotes": pythonic('''"'" + value + "'"'''),
    "python in bare double quotes": pythonic("""'"' + value + '"'"""),
    "gemma": gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "function gemma": gemma("<start_function_call>", "<end_function_call>", "<escape>"),
}
LISTING_TOOLS = {
    "smollm3": template(listing="Put calls in <tool_call> tags. {{ tools }}"),
    "granite": template(listing="Start calls with <|tool_call|>. {{ tools | tojson }}"),
    "lfm2": template(listing="List of tools: {{ tools | tojson }}"),
    "phi": template(
        CONTENT + "{% if message.tools %}<|tool|>{{ message.tools }}<|/tool|>{% endif %}",
        listing="",
    ),
}
WITHOUT_TOOLS = {
    "plain": template(listing=""),
    "alternating": template(listing="", check=ALTERNATING),
    "dropping": template(
        listing="", check="{% if message.role == 'tool' %}{% continue %}{% endif %}"
    ),
    "unknown format": template(CONTENT + each_call("CALL {{ call.name }} {{ call.arguments }}")),
}
TEMPLATES = WRITING_CALLS | LISTING_TOOLS | WITHOUT_TOOLS
