"""The JSON Schema for editors. After changing a key, write it out again:

python -m tests.support.schema > agent/runferry/run-file.schema.json
"""

import json

from runferry.model.runfile.keys.request import ANCHOR_KEY, RUN_FILE


def schema_text() -> str:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "runferry run file"}
    return json.dumps(head | RUN_FILE.schema | {"patternProperties": {ANCHOR_KEY.pattern: {}}}, indent=1)


if __name__ == "__main__":
    print(schema_text())
