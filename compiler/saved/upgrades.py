"""Brings the rows of an older format up to the present one, before they are decoded."""

from collections.abc import Callable

from compiler.saved.encoding import Json


def upgraded(rows: list[Json], version: int) -> list[Json]:
    for upgrade in _UPGRADES[version - 1 :]:
        rows = upgrade(rows)
    return rows


def _from_format_1(rows: list[Json]) -> list[Json]:
    def with_short_type(reference: Json, field: str, tensor_type: Json) -> Json:
        """Format 1 had flags that meant int16 for an int32 tensor, and fp16 for any other."""
        _, name, fields = upgrade(rows[reference["@"]])
        _, dtype = rows[rows[tensor_type["@"]][2]["dtype"]["@"]]
        short = {"@": ["dtype", "int16" if dtype == "int32" else "float16"]}
        return {"@": ["object", name, {**fields, field: short}]}

    def upgrade(row: Json) -> Json:
        match row:
            case ["object", "Stretch", fields]:
                fields["limited"] = fields.pop("largest")
                return ["object", "LaunchSequence", fields]
            case ["object", "Repeat", fields]:
                return ["object", "HostLoop", fields]
            case ["value", tensor_type, is_narrow]:
                if is_narrow:
                    tensor_type = with_short_type(tensor_type, "narrowed", tensor_type)
                return ["value", tensor_type]
            case ["object", "Attention", fields]:
                # Its last two inputs were a factor and a term for the scores.
                steps = [_score_step("MUL"), _score_step("ADD")]
                added = {"scale": 1.0, "steps": steps, "has_key_ranges": False}
                return [
                    "object",
                    "Attention",
                    {"zero_if_masked": fields["zero_if_masked"], **added},
                ]
            case ["object", name, {"half": _, **others}]:
                return ["object", name, others]
            case ["node", op, inputs, *rest] if rows[op["@"]][2].get("half"):
                input_type = rows[inputs[0]["@"]][1]
                return ["node", with_short_type(op, "operand_type", input_type), inputs, *rest]
        return row

    return [upgrade(row) for row in rows]


def _score_step(op: str) -> Json:
    fields = {"op": {"@": ["enum", "Op", op]}, "position": 0, "other_operands": 1}
    return {"@": ["object", "ScoreStep", fields]}


_UPGRADES: tuple[Callable[[list[Json]], list[Json]], ...] = (_from_format_1,)
"""The first takes format 1 to format 2, and so on."""
