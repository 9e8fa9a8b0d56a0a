"""The types of the functions in our WIT files, so that an import of another type is never served.

This reads only as much WIT as those files use. A signature looks like `(borrow<queue>, u32) -> list<u32>`.
"""

import re
from collections.abc import Iterable

_INTERFACE = re.compile(r"^interface ([\w-]+) \{(.*?)^\}", re.MULTILINE | re.DOTALL)
_RESOURCE = re.compile(r"resource ([\w-]+) \{(.*?)\}", re.DOTALL)
_FUNCTION = re.compile(r"(?:([\w-]+): func|constructor)\((.*)\)( -> .*)?;")


def read_signatures(sources: Iterable[str]) -> dict[str, dict[str, str]]:
    """Returns the signatures by interface and function. All the sources share their type aliases."""
    texts = [re.sub(r"//.*", "", source) for source in sources]
    whole = "\n".join(texts)
    aliases = dict(re.findall(r"type ([\w-]+) = (.*);", whole))
    aliases |= {name: f"enum({cases})" for name, cases in re.findall(r"enum ([\w-]+) \{ (.*) \}", whole)}

    def signature(parameters: str, result: str) -> str:
        text = f"({re.sub(r'[a-z-]+: ', '', parameters).removesuffix(', ')}){result}"
        return re.sub(r"[a-z][\w-]*", lambda word: aliases.get(word[0], word[0]), text)

    interfaces: dict[str, dict[str, str]] = {}
    for text in texts:
        (package,) = re.findall(r"package ([\w:]+)", text)
        for interface, body in _INTERFACE.findall(text):
            functions = interfaces[f"{package}/{interface}"] = {}
            for name, parameters, result in _FUNCTION.findall(_RESOURCE.sub("", body)):
                functions[name] = signature(parameters, result)
            for resource, members in _RESOURCE.findall(body):
                for name, parameters, result in _FUNCTION.findall(members):
                    if name:
                        own = f"borrow<{resource}>, {parameters}"
                        functions[f"[method]{resource}.{name}"] = signature(own, result)
                    else:
                        functions[f"[constructor]{resource}"] = signature(parameters, f" -> {resource}")
    return interfaces
