"""The JSON Schema of experiment specs. `python -m langgraph_multiverse.records.experiment_schema` prints it."""

import json
from typing import Any

from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema

from langgraph_multiverse.records.experiment import ExperimentSpec
from langgraph_multiverse.records.interventions import KINDS


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """The models' own schema, with the shorthands and spellings that they accept."""
    schema = ExperimentSpec.model_json_schema(schema_generator=_Generator)
    models, top = schema["$defs"], schema["properties"]
    intervention, hypothesis, policy = (models[name] for name in ("Intervention", "Hypothesis", "ReplayPolicy"))
    del models["InProcess"], policy["properties"]["human"], schema["required"]
    for name in ("live_tools", "live_nodes", "pure_tools"):
        policy["properties"][name] = _one_or_more({"type": "string"})
    models["Target"]["properties"]["namespace"] = _one_or_more({"type": "string"})
    intervention["description"] = "One change to a run. Target keys may also stand beside `kind`."
    intervention["properties"] |= {
        **models["Target"]["properties"],
        "kind": {"enum": sorted(KINDS)},
        "ops": _one_or_more({"type": "object"}),
    }
    for holder in (top, hypothesis["properties"]):
        holder["interventions"] = _one_or_more(_ref("Intervention"))
        holder["policy"] = holder["replay_policy"]
    models["LoneIntervention"] = {
        **intervention,
        "title": "LoneIntervention",
        "description": "A hypothesis of one intervention.",
        "properties": {**intervention["properties"], **hypothesis["properties"]},
    }
    del models["LoneIntervention"]["properties"]["interventions"]
    for holder in (top, models["BaseRunSpec"]["properties"]):
        holder["base_run_id"] = {"type": ["string", "integer"], "description": holder["base_run_id"]["description"]}
    top["hypotheses"]["items"] = {"anyOf": [_ref("Hypothesis"), _ref("LoneIntervention")]}
    top["base_runs"]["items"] = {"anyOf": [{"type": ["string", "integer"]}, _ref("BaseRunSpec")]}
    top["budget"]["anyOf"].append({"type": "integer", "minimum": 0})
    top["verifier"]["type"] = "string"
    top["$schema"] = {"type": "string"}
    bases = [spell(name) for name in ("base_run_id", "parent_branch_id", "base_runs") for spell in (str, to_camel)]
    schema["allOf"] = [_any_of_keys(bases), _any_of_keys(["hypotheses", "interventions"])]
    for model in (schema, *models.values()):
        model["properties"] |= {to_camel(name): field for name, field in model["properties"].items() if "_" in name}
    return {"$schema": _Generator.schema_dialect, **schema}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _one_or_more(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _any_of_keys(keys: list[str]) -> dict[str, Any]:
    return {"anyOf": [{"required": [key]} for key in keys]}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
