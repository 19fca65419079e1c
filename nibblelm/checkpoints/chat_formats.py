"""The Llama chat formats, which Meta's checkpoints come without, as Jinja templates."""

LLAMA_2 = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
{%- if not turns %}
    {{- raise_exception('Llama 2 needs a message from the user.') }}
{%- endif %}
{%- for turn in turns %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('Llama 2 takes a system message, then user and assistant in turn.') }}
    {%- elif turn.role == 'assistant' %}
        {{- ' ' + turn.content.strip() + ' ' + eos_token }}
    {%- else %}
        {%- set text = turn.content %}
        {%- if has_system and loop.first %}
            {%- set text = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' + text %}
        {%- endif %}
        {{- bos_token + '[INST] ' + text.strip() + ' [/INST]' }}
    {%- endif %}
{%- endfor %}
""".strip()

LLAMA_3 = r"""
{%- macro header(role) %}
    {{- '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}
{%- endmacro %}
{{- bos_token }}
{%- for message in messages %}
    {{- header(message.role) + message.content.strip() + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- header('assistant') }}
{%- endif %}
""".strip()
