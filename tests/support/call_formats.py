"""A call of `look(city="Lima")` in each format that one of vLLM's tool parsers reads."""

import re

ARGUMENTS = '{"city": "Lima"}'
_JSON = f'{{"name": "look", "arguments": {ARGUMENTS}}}'
_XML = "<function=look>\n<parameter=city>\nLima\n</parameter>\n</function>"
_PAIR = "<arg_key>city</arg_key><arg_value>Lima</arg_value>"
_INVOKE = '<invoke name="look"><parameter name="city">Lima</parameter></invoke>'


def _deepseek(call):
    one = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return f"<｜tool▁calls▁begin｜>{one}<｜tool▁calls▁end｜>"


def _prefixed(prefix, xml):
    return re.sub("</?", rf"\g<0>{prefix}", xml)


def _dsml(outer, space=""):
    tag = f"｜DSML｜{space}"
    value = f'<{tag}parameter name="city" string="true">Lima</{tag}parameter>'
    return f'<{tag}{outer}>\n<{tag}invoke name="look">\n{value}\n</{tag}invoke>\n</{tag}{outer}>'


DEEPSEEK_V3 = _deepseek(f"function<｜tool▁sep｜>look\n```json\n{ARGUMENTS}\n```")
CALLS = [
    DEEPSEEK_V3,
    _deepseek(f"look<｜tool▁sep｜>{ARGUMENTS}"),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _dsml("calls", " "),
    f"<tool_call>\n{_JSON}\n</tool_call>",
    f"<tool_call>\n{_XML}\n</tool_call>",
    f"<tool_call>look\n{_PAIR}</tool_call>",
    f"<tool_calls>[{_JSON}]</tool_calls>",
    f"<tool_calls><tool_call>look<tool_sep>{_PAIR}</tool_call></tool_calls>",
    f"<longcat_tool_call>{_JSON}</longcat_tool_call>",
    f"<seed:tool_call>\n{_XML}\n</seed:tool_call>",
    f"<zyphra_tool_call>\n{_XML}\n</zyphra_tool_call>",
    f"<minimax:tool_call>{_INVOKE}</minimax:tool_call>",
    f"<dots_function_call>{_INVOKE}</dots_function_call>",
    f"<function_call> {_JSON}",
    f"<|tool_call|>[{_JSON}]",
    f"[{_JSON}]",
    f'{{"name": "look", "parameters": {ARGUMENTS}}}',
    f'<|action_start|><|plugin|>{{"name": "look", "parameters": {ARGUMENTS}}}<|action_end|>',
    f"[TOOL_CALLS]look[ARGS]{ARGUMENTS}",
    f'<|tools_prefix|>[{{"look": {ARGUMENTS}}}]<|tools_suffix|>',
    f"<|function_call|>{_JSON}",
    '[look(city="Lima")]',
    '<function_calls>look(city="Lima")</function_calls>',
    '<|tool_call_start|>[look(city="Lima")]<|tool_call_end|>',
    '<|tool_call>call:look{city:<|"|>Lima<|"|>}<tool_call|>',
    "<start_function_call>call:look{city:<escape>Lima<escape>}<end_function_call>",
    '<function name="look"><param name="city">Lima</param></function>',
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    f"<ctrl2><ctrl3>{_JSON}<ctrl4>",
    f"<tool_call>{''.join(_XML.splitlines())}</tool_call>",
    f'<|message_model|><|content_invoke_tool_json|>{{"name":"look","args":{ARGUMENTS}}}'
    "<|end_message|>",
    f" to=look<|message|><atem:function_calls>{_prefixed('atem:', _INVOKE)}"
    "</atem:function_calls><|eot|>",
    _prefixed("ifm|", f"<tool_calls><tool_call>look\n{_PAIR}</tool_call></tool_calls>"),
    f"<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>"
    f"{_prefixed('steptml:', _INVOKE)}<｜tool_call_end｜><｜tool_calls_end｜>",
    '<|open|>tools<|sep|><|open|>call tool="look" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>Lima<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|>",
    (
        "(begin_tool_requests)(begin_tool_request)(begin_tool_name)look(end_tool_name)"
        f"(begin_tool_arguments)<|plamo:constrain|>json<|plamo:msg|>{ARGUMENTS}"
        "(end_tool_arguments)(end_tool_request)(end_tool_requests)"
    )
    .replace("(", "<|plamo:")
    .replace(")", ":plamo|>"),
]
# What these models' tokenizers would have a token for.
_MARKER = r"</?｜DSML｜[ a-z_]*calls>|｜DSML｜|<(?!/?｜DSML)[^<>= ]+>|\[[A-Z_]+\]"
MARKERS = sorted({*re.findall(_MARKER, "".join(CALLS))})

# What some reasoning parser takes for reasoning, and then for the answer's start and end.
THOUGHTS = [
    ("<think>", "</think>", ""),
    ("", "</think>", ""),
    ("<seed:think>", "</seed:think>", ""),
    ("<mm:think>", "</mm:think>", ""),
    ("<think>\n", "\n</think>\n<answer>\n", "\n</answer>"),
    ("Here is my thought process:", "Here is my response:", ""),
    ("<|channel>thought\n", "<channel|>", ""),
    ("<|inner_prefix|>", "<|inner_suffix|>", ""),
]
REASONING_MARKERS = sorted({*re.findall(_MARKER, "".join(map("".join, THOUGHTS)))})
