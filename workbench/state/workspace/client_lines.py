"""Writes the lines with which curl and Python ask a server's endpoint for an answer."""

import json
import shlex
import subprocess
import sys

KEY_VARIABLE = "PIE_WORKBENCH_TOKEN"
_MESSAGES = [{"role": "user", "content": "Hello"}]


def curl_line(base_url: str, model: str, needs_key: bool, windows: bool = sys.platform == "win32") -> str:
    """The line is for a POSIX shell, or for cmd.exe. It takes the key from the environment."""
    body = json.dumps({"model": model, "messages": _MESSAGES})
    words = ["curl", f"{base_url}/chat/completions", "-H", "Content-Type: application/json", "-d", body]
    words += ["-g"] * ("[" in base_url)  # Old releases of curl take an IPv6 address for a pattern.
    line = subprocess.list2cmdline(words) if windows else shlex.join(words)
    key = f"%{KEY_VARIABLE}%" if windows else f"${KEY_VARIABLE}"
    return line + f' -H "Authorization: Bearer {key}"' * needs_key


def python_lines(base_url: str, model: str, needs_key: bool) -> str:
    key = f'os.environ["{KEY_VARIABLE}"]' if needs_key else '"none"'
    url, name = (json.dumps(text, ensure_ascii=False) for text in (base_url, model))
    return (
        "import os\n\n" * needs_key + "from openai import OpenAI\n\n"
        f"client = OpenAI(base_url={url}, api_key={key})\n"
        f"answer = client.chat.completions.create(model={name}, messages={json.dumps(_MESSAGES)})\n"
        "print(answer.choices[0].message.content)\n"
    )
