import json

import pydantic
import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tune_headroom.config import ConfigError, HeadroomConfig
from tune_headroom.config.schema import SCHEMA_FILE, build_schema

SHIPPED = json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))
SIZES = "2GiB|2 Gi|2g|2gb|1.5T|2147483648|1e9|10%|100%|0.1|0|1|16|150%|-2g|2 gigs|true|null|[]"
SAMPLES = {
    "host: {{limit: {}}}": SIZES,
    "gpu: {{reserve: {}}}": SIZES,
    "gpu: {{hint: {}}}": SIZES,
    "wait_timeout: {}": "90s|30 min|1h30m|2H|45|0|-1|soon|5ms|null",
    "mode: {}": "observe|Enforce|off|null",
    "version: {}": "1|2|0|null",
    "warm_start: {}": "old|false|off|s3://bucket/old|''|[a]",
    "{}": "|host:|host: 2g|hots: {}|host: {limt: 2g}|[]",
}


@pytest.mark.skipif(
    tuple(map(int, pydantic.VERSION.split(".")[:2])) < (2, 9),
    reason="an older pydantic words it otherwise",
)
def test_the_shipped_schema_is_current():
    Draft202012Validator.check_schema(SHIPPED)
    assert build_schema() == SHIPPED, "run: python -m tune_headroom.config.schema"


@pytest.mark.parametrize("template", SAMPLES)
def test_the_schema_agrees_with_the_parser(template, tmp_path):
    path = tmp_path / "headroom.yaml"
    for value in SAMPLES[template].split("|"):
        path.write_text(template.format(value))
        try:
            HeadroomConfig.from_yaml(path)
            accepted = True
        except ConfigError:
            accepted = False
        document = YAML(typ="safe").load(path)
        assert Draft202012Validator(SHIPPED).is_valid(document) == accepted, value
