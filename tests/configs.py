"""The rows of the C++'s configuration tables, as requests."""

import json

from cutebuild.spec.plan import KEYWORDS

# CUTLASS names a block-scaled D by its fusion, and the tables keep only the fusion's name.
SCALED_OUTPUTS = {"float_e2m1_t": "nvfp4", "float_e2m3_t": "mxfp6_e2m3", "float_e4m3_t": "mxfp8"}


def rows(folder, table):
    found = [json.loads(line) for line in (folder / f"{table}.jsonl").read_text().splitlines()]
    assert found
    return found


def as_request(row):
    request = {key: row[key] for key in KEYWORDS if key in row}
    if "Sparse" in row["op_class"]:
        request["sparse"] = True
    if row.get("stage_count", "").startswith("StageCount<"):
        request["stages"] = int(row["stage_count"].removeprefix("StageCount<").removesuffix(">"))
    if "BlockScaleFactor" in row.get("fusion", ""):
        request["d"] = SCALED_OUTPUTS.get(row["d"], row["d"])
    return request
