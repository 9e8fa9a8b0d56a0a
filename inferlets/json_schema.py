"""Extract a record that is sure to fit a JSON schema.

Select a token: Distribution marks as barred what the model would have
said, had the schema allowed it.
"""

import json
from typing import Any

import inferlet

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 30},
        "pet": {"enum": ["cat", "dog", "parrot", "none"]},
    },
    "required": ["name", "age", "city", "pet"],
    "additionalProperties": False,
}


async def main(
    text: str = "Maria Silva, 34, lives in Lisbon with her parrot.",
    temperature: float = 0.0,
) -> Any:
    ctx = inferlet.Context()
    ctx.user(f"{text}\n\nGive the name, age, city and pet as JSON.")
    answer = await ctx.generate(temperature=temperature, json_schema=SCHEMA)
    return json.loads(answer)
