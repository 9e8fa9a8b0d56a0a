"""One sample of each form of tool calls. Each is written out in full, and holds the calls of `CALLS`."""

from typing import NamedTuple

CODE = '  if a < b:\n\tsay("hi")\n'
CALLS = [
    {"name": "fs.write-file", "arguments": {"code": CODE, "modes": [1, 2], "sync": True, "tag": "007"}},
    {"name": "now", "arguments": {}},
]
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "modes": {"type": "array", "items": {"type": "integer"}},
        "sync": {"type": "boolean"},
        "tag": {"type": "string"},
    },
    "required": ["code"],
}
TOOLS = [{"type": "function", "function": {"name": "fs.write-file", "parameters": SCHEMA}}, {"name": "now"}]

_JSON = r'{"code": "  if a < b:\n\tsay(\"hi\")\n", "modes": [1, 2], "sync": true, "tag": "007"}'
_OBJECT = f'{{"name": "fs.write-file", "arguments": {_JSON}}}'
_NOW = '{"name": "now", "arguments": {}}'
_PYTHON = r'[fs.write-file(code="  if a < b:\n\tsay(\"hi\")\n", modes=[1, 2], sync=True, tag="007"), now()]'
_GLM = (
    f"<tool_call>fs.write-file¶<arg_key>code</arg_key>¶<arg_value>{CODE}</arg_value>¶"
    "<arg_key>modes</arg_key>¶<arg_value>[1, 2]</arg_value>¶<arg_key>sync</arg_key>¶<arg_value>true</arg_value>¶"
    "<arg_key>tag</arg_key>¶<arg_value>007</arg_value>¶</tool_call>¶<tool_call>now¶</tool_call>"
)
_DSML = (
    '<¶BLOCK>\n<¶invoke name="fs.write-file">\n'
    f'<¶parameter name="code" string="true">{CODE}</¶parameter>\n'
    '<¶parameter name="modes" string="false">[1, 2]</¶parameter>\n'
    '<¶parameter name="sync" string="false">true</¶parameter>\n'
    '<¶parameter name="tag" string="true">007</¶parameter>\n'
    '</¶invoke>\n<¶invoke name="now">\n</¶invoke>\n</¶BLOCK>'
)


class Form(NamedTuple):
    signs: str  # This stands in for the chat template.
    text: str
    count: int = 2

    @property
    def calls(self):
        return CALLS[: self.count]


FORMS = {
    "plain": Form("", f"<tool_call>\n{_OBJECT}\n</tool_call>", 1),
    "hermes": Form(
        "<tool_call> arguments </think> <|im_start|>assistant",
        f"<tool_call>\n{_OBJECT}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>",
    ),
    "qwen xml": Form(
        "<tool_call> <function= <parameter= </think> <|im_start|>assistant",
        f"<tool_call>\n<function=fs.write-file>\n<parameter=code>\n{CODE}\n</parameter>\n"
        "<parameter=modes>\n[1, 2]\n</parameter>\n<parameter=sync>\nTrue\n</parameter>\n"
        "<parameter=tag>\n007\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm 4.5": Form("<tool_call> </arg_key>\n<arg_value> </think> <|assistant|>", _GLM.replace("¶", "\n")),
    "glm 4.7": Form("<tool_call> <arg_key> </think> <|assistant|>", _GLM.replace("¶", "")),
    "gemma": Form(
        "<|tool_call> <|turn>model <tool_response|>",
        f'<|tool_call>call:fs.write-file{{code:<|"|>{CODE}<|"|>,modes:[1,2],sync:true,tag:<|"|>007<|"|>}}'
        "<tool_call|><|tool_call>call:now{}<tool_call|>",
    ),
    "gpt-oss": Form(
        "<|channel|> <|message|> <|start|>assistant",
        f"<|channel|>commentary to=functions.fs.write-file <|constrain|>json<|message|>{_JSON}",
        1,
    ),
    "mistral": Form(
        "[TOOL_CALLS] [ARGS] [/THINK] [/INST] [/TOOL_RESULTS]",
        f"[TOOL_CALLS]fs.write-file[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "mistral nemo": Form("[TOOL_CALLS] [/INST]", f"[TOOL_CALLS][{_OBJECT}, {_NOW}]"),
    "llama 3": Form("<|start_header_id|> ipython", f'{{"name": "fs.write-file", "parameters": {_JSON}}}', 1),
    "llama 4": Form("<|header_start|> ipython", _PYTHON),
    "functionary": Form(
        "<|start_header_id|> <function=",
        f"<function=fs.write-file>{_JSON}</function><function=now>{{}}</function>",
    ),
    "lfm": Form("<|tool_call_start|>", f"<|tool_call_start|>{_PYTHON}<|tool_call_end|>"),
    "granite 3": Form("<|tool_call|> <|start_of_role|> </think>", f"<|tool_call|>[{_OBJECT}, {_NOW}]"),
    "deepseek 3": Form(
        "<｜tool▁call▁begin｜> ```json </think> <｜Assistant｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>fs.write-file\n```json\n{_JSON}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek 3.1": Form(
        "<｜tool▁call▁begin｜> </think> <｜Assistant｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>fs.write-file<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek 3.2": Form(
        "｜DSML｜ function_calls", _DSML.replace("¶", "｜DSML｜").replace("BLOCK", "function_calls")
    ),
    "deepseek 4": Form("｜DSML｜", _DSML.replace("¶", "｜DSML｜").replace("BLOCK", "tool_calls")),
    "deepseek 4.1": Form("｜DSML｜ calls>", _DSML.replace("¶", "｜DSML｜ ").replace("BLOCK", "calls")),
}
