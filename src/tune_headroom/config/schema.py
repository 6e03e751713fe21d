"""The JSON Schema of the YAML file. Run this module to rewrite the copy in the package."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from tune_headroom.config.model import HeadroomConfig

SCHEMA_FILE = Path(__file__).with_name("headroom.schema.json")


def build_schema() -> dict[str, Any]:
    schema = HeadroomConfig.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["type"] = ["object", "null"]  # An empty file or section means the defaults.
        for setting in section["properties"].values():
            setting.pop("title", None)
            if "anyOf" in setting and {"type": "null"} not in setting["anyOf"]:
                setting["anyOf"].append({"type": "null"})
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(build_schema(), indent=2) + "\n", encoding="utf-8")
