"""The tables of docs/ir.md, made from the ops' declarations. Running this rewrites them."""

from support import ROOT
from tiledsl.ir.ops.effects import Proxy
from tiledsl.ir.ops.elementwise import ARITHMETIC
from tiledsl.ir.ops.kinds import KINDS

PAGE, START = ROOT / "docs/ir.md", "## Ops of tile IR\n"


def tables():
    plain = [name for name, kind in KINDS.items() if kind.meaning and name not in ARITHMETIC]
    scheduled = [name for name, kind in KINDS.items() if not kind.meaning]
    arithmetic = {}
    for name in ARITHMETIC:
        arithmetic.setdefault(KINDS[name].signature.text, []).append(f"`{name}`")
    lines = [START, *table(plain), "", "## Arithmetic", ""]
    lines += ["These are pure, and work at each position.", "", "| Operands | Ops |", "|---|---|"]
    lines += [f"| `{operands}` | {', '.join(names)} |" for operands, names in arithmetic.items()]
    return "\n".join([*lines, "", "## Ops that scheduling adds", "", *table(scheduled), ""])


def table(names):
    yield "| Op | Attributes | Does | Effects |\n|---|---|---|---|"
    for name in names:
        kind = KINDS[name]
        attributes = ", ".join(
            f"`{key}{'' if each.is_required else '?'}: {each}`"
            for key, each in kind.signature.attributes.items()
        )
        form = f"`{name}({kind.signature.text}){' {}' * kind.regions}`"
        motion = {"PURE": "Pure", "READS": "Ordered", "WRITES": "Kept"}[kind.effect.name]
        effects = "; ".join([motion, *map(describe, kind.memory)])
        yield f"| {form} | {attributes} | {' '.join(kind.summary.split())} | {effects} |"


def describe(effect):
    words = [f"{'writes' if effect.writes else 'reads'} `{effect.operand}`"]
    words += ["by the async proxy"] * (effect.proxy is Proxy.ASYNC)
    words += [f"until `{effect.until}`"] * bool(effect.until)
    if effect.when:
        words.append(f"{'if' if effect.when[1] else 'unless'} `{effect.when[0]}`")
    return " ".join(words)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(START)[0] + tables())
